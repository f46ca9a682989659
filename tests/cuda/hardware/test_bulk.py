"""More data than the interpreter can take: every float32, full grids, and 2**32 elements."""

import numpy as np
import pytest

import nbquant as nq
from tests.support import from_torch, normal, to_torch


def assert_same_bytes(actual, expected):
    assert actual.shape == expected.shape
    assert actual.tobytes() == expected.tobytes()


def every_float32(torch):
    for start in range(-(1 << 31), 1 << 31, 1 << 26):
        bits = torch.arange(start, start + (1 << 26), device="cuda").int()
        yield bits.view(torch.float32)


@pytest.mark.parametrize("scale", [0.1, 3.0, 1.9999999, 1e-38, 1e-42, 2e38])
def test_every_float32_is_divided_and_rounded_as_by_torch(torch, scale):
    qp = nq.QParams("int16", scale, 3)
    # torch would multiply by the reciprocal of a Python number.
    divisor = torch.tensor(scale, device="cuda")
    for x in every_float32(torch):
        levels = ((x / divisor).round() + 3).clamp(-32768, 32767)
        assert torch.equal(nq.quantize(x, qp), levels.nan_to_num(-32768).short())
        y, expected = nq.fake_quantize(x, qp), (levels - 3) * divisor
        assert ((y == expected) | y.isnan() & expected.isnan()).all()


def test_every_mantissa_gives_the_rounded_quotient(torch):
    """These quotients are whole numbers, so their codes show every bit."""
    x = (torch.arange(1 << 23, 1 << 24, device="cuda") * 2.0).expand(32, -1).contiguous()
    scales = np.random.default_rng(0).uniform(1, 2, (128, 32)).astype(np.float32)
    scales[0] = np.float32([1, 2]).repeat(16) + np.r_[0:16, -16:0] * 2.0**-23
    for scale in torch.from_numpy(scales).cuda():
        codes = nq.quantize(x, nq.QParams("int32", scale, axis=0))
        assert torch.equal(codes, (x / scale[:, None]).int())


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_every_float32_gets_torchs_float8(torch, name, scale):
    qp, dtype = nq.QParams(name, scale), getattr(torch, name)
    divisor, largest = torch.tensor(scale, device="cuda"), torch.finfo(dtype).max
    for x in every_float32(torch):
        codes, expected = nq.quantize(x, qp), (x / divisor).clamp(-largest, largest).to(dtype)
        same = codes.view(torch.uint8) == expected.view(torch.uint8)
        assert torch.where(x.isnan(), codes.float().isnan(), same).all()


SCHEMES = {
    "tensor": nq.Scheme("uint8"),
    "rows": nq.Scheme("int8", "symmetric", axis=0),
    "columns": nq.Scheme("uint8", axis=1, rounding="stochastic"),
    "groups": nq.Scheme("uint4", block=128),
    "groups down": nq.Scheme("uint4", block=64, axis=0),
    "tiles": nq.Scheme("float8_e4m3fn", block=(128, 128)),
    "MXFP4": nq.MXFP4,
    "NVFP4": nq.NVFP4,
    "NF4": nq.NF4,
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(4096, 4096), (3001, 1003)], ids=str)
@pytest.mark.parametrize("name", SCHEMES)
def test_a_full_gpu_gives_the_cpus_bits(torch, name, shape, dtype):
    host, scheme = normal(shape, dtype), SCHEMES[name]
    x, expected = to_torch(host).cuda(), nq.quantize_dynamic(host, scheme, seed=1)
    codes, qp = nq.quantize_dynamic(x, scheme, seed=1)
    assert qp == expected.qparams == nq.choose_qparams(x, scheme)
    assert_same_bytes(from_torch(codes.cpu()), expected.codes)
    y = nq.fake_quantize(x, qp, seed=1)
    assert_same_bytes(from_torch(y.cpu()), nq.dequantize(*expected, dtype))
    assert torch.equal(nq.dequantize(codes, qp, dtype), y)


@pytest.mark.parametrize("layout", nq.LAYOUTS)
def test_a_full_gpu_gives_the_cpus_bytes(torch, layout):
    host = normal((4099, 1280))
    expected = nq.encode(host, layout)
    data = nq.encode(torch.from_numpy(host).cuda(), layout)
    assert_same_bytes(data.cpu().numpy(), expected)
    assert_same_bytes(nq.decode(data, layout).cpu().numpy(), nq.decode(expected, layout))
    bags = np.random.default_rng(0).integers(0, len(host), 30_000), np.arange(0, 30_000, 7)
    sums = nq.embedding_bag(data, layout, *(torch.from_numpy(a).cuda() for a in bags))
    assert_same_bytes(sums.cpu().numpy(), nq.embedding_bag(expected, layout, *bags))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("block", [32, 1024, 16384])
def test_a_full_gpu_rotates_like_the_cpu(torch, block, dtype):
    host = normal((1027, 16384), dtype)
    y = nq.hadamard(to_torch(host).cuda(), block, seed=1)
    assert_same_bytes(from_torch(y.cpu()), nq.hadamard(host, block, seed=1))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_full_gpu_finds_the_cpus_ranges(torch, name):
    host, importance = normal((3001, 1003)), np.exp(normal(1003, seed=1))
    qp = nq.choose_qparams(torch.from_numpy(host).cuda(), SCHEMES[name], importance=importance)
    assert qp == nq.choose_qparams(host, SCHEMES[name], importance=importance)


def test_a_full_gpu_counts_like_the_cpu(torch):
    host = normal(1 << 24)
    ours, cpu = (nq.HistogramObserver(nq.Scheme("uint8")) for _ in range(2))
    ours.update(torch.from_numpy(host).cuda())
    assert_same_bytes(ours.histogram, cpu.update(host).histogram)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_sums_are_the_same_on_every_run(torch, axis):
    x, dy = (torch.from_numpy(normal((4096, 4096), seed=seed)).cuda() for seed in (0, 1))
    qp = nq.choose_qparams(x / 2, nq.Scheme("uint4", axis=axis))
    first, *others = (torch.stack(nq.learnable_backward(dy, x, qp)[1:]) for _ in range(20))
    assert all(torch.equal(first, other) for other in others)


def test_more_than_four_billion_elements(torch):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("this needs 16 GiB of GPU memory")
    x = torch.ones((2**20 + 1, 4096), dtype=torch.float16, device="cuda")
    x[-1, -1] = 127
    assert [end.item() for end in nq.minmax(x)] == [1, 127]
    codes, qp = nq.quantize_dynamic(x, nq.Scheme("int8", "symmetric", axis=0))
    assert codes[-1, -2:].tolist() == [1, 127]
    assert [end.item() for end in torch.aminmax(codes[:-1])] == [127, 127]
    nq.dequantize(codes, qp, out=x)
    assert x[-1, -1] == (127 * qp.scale[-1]).half()
