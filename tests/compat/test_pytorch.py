import numpy as np
import pytest
import safetensors.numpy

import nbquant as nq
from nbquant.compat import pytorch
from nbquant.compat.pytorch import fake_quantize_per_tensor_affine_backward as backward
from nbquant.compat.pytorch import fake_quantize_per_tensor_affine_forward as forward
from tests.data import make_torch_vectors as vectors
from tests.support import assert_same, normal, tie_heavy, to_torch


def check(device, case, x, scale, zero_point, values, codes=None):
    result = vectors.call(pytorch, case, device.put(x), scale, zero_point)
    if codes is not None:
        assert_same(device.get(result.codes), codes)
        result = nq.dequantize(*result)
    assert_same(device.get(result), values)


@pytest.mark.parametrize("case", vectors.CASES)
def test_the_bits_that_torch_gave(device, case):
    arrays = safetensors.numpy.load_file(vectors.PATH).items()
    check(device, case, **{k.split("/")[1]: v for k, v in arrays if k.startswith(f"{case}/")})


@pytest.mark.parametrize("case", vectors.CASES)
def test_the_bits_that_torch_gives(device, case):
    # torch 2.11 adds the zero point after rounding in `quantize_per_tensor` and `_per_channel`.
    pytest.importorskip("torch", minversion="2.13" if case.startswith("quantize_") else None)
    given = vectors.inputs(case, (24, 501))
    check(device, case, **given, **vectors.torch_results(case, **given))


def test_torchs_tensors_and_dtypes_are_accepted():
    torch = pytest.importorskip("torch")
    x, scale, zero_point = to_torch(normal(40)), torch.tensor([0.1]), torch.tensor([3]).int()
    y = pytorch.fake_quantize_per_tensor_affine(x, scale, zero_point, 0, 255)
    assert torch.equal(y, torch.fake_quantize_per_tensor_affine(x, scale, zero_point, 0, 255))
    for dtype in torch.quint8, torch.uint8:
        codes = pytorch.quantize_per_tensor(x, scale[0], zero_point[0], dtype).codes
        assert codes.tolist() == (y / 0.1 + 3).round().tolist()


def test_a_float_zero_point_per_tensor_loses_its_fraction():
    x, scale, zero_point = np.float32([0.04, 0.05, 0.15, 0.26]), [0.1], [3.6]
    y = pytorch.fake_quantize_per_tensor_affine(x, scale, zero_point, -128, 127)
    assert_same(y, np.float32([0, 0, 0.2, 0.3]))
    x = np.float32([-0.34, -0.36, 25.24, 25.26])
    assert_same(forward(x, 0.1, 3.6), forward(x, 0.1, 3))
    assert backward(x, np.ones_like(x), 0.1, 3.6).tolist() == [1, 0, 1, 0]


#: Each zero point's value, dtype and shape.
ZERO_POINTS = [
    (3.6, "float32", (1,)),
    (-3.6, "float32", ()),
    (3.0, "float32", ()),
    (4.5, "float16", (1, 1)),
    (127.5, "float32", ()),
    (3, "int32", (1, 1)),
]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(("zero", "dtype", "shape"), ZERO_POINTS)
def test_qparams_that_are_tensors(zero, dtype, shape):
    torch = pytest.importorskip("torch", minversion="2.13")
    x = to_torch(tie_heavy(nq.QParams("int8", 0.1), (2, 500), "float32", edges=[0.0, 60.0, -60.0]))
    scale, zero = torch.full(shape, 0.1), torch.full(shape, zero, dtype=getattr(torch, dtype))
    # Per channel, torch rounds near ties differently if the zero point is float16.
    zeros = zero.flatten().repeat(2)
    per_channel = scale.flatten().repeat(2), zeros.float() if dtype == "float16" else zeros, 0
    for name, qparams in ("per_tensor", (scale, zero)), ("per_channel", per_channel):
        ours, theirs = (getattr(library, f"quantize_{name}") for library in (pytorch, torch))
        q, expected = ours(x, *qparams, torch.qint8), theirs(x, *qparams, torch.qint8)
        assert torch.equal(q.codes, expected.int_repr())
        assert torch.equal(nq.dequantize(*q), expected.dequantize())
        ours, theirs = (getattr(lib, f"fake_quantize_{name}_affine") for lib in (pytorch, torch))
        assert torch.equal(ours(x, *qparams, -128, 127), theirs(x, *qparams, -128, 127))


def test_a_float_zero_point_may_lie_beyond_the_codes():
    torch = pytest.importorskip("torch")
    x = to_torch(tie_heavy(nq.QParams("int8", 0.1), (500,), "float32", edges=[-60.0]))
    arguments = x, torch.tensor(0.1), torch.tensor(201.7), -128, 127
    expected = torch.fake_quantize_per_tensor_affine(*arguments)
    assert torch.equal(pytorch.fake_quantize_per_tensor_affine(*arguments), expected)


@pytest.mark.parametrize(
    "dtype", ["qint8", "torch.qint8", "INT8", np.int8, np.dtype("i1"), nq.int8]
)
def test_dtypes_by_any_name(dtype):
    assert pytorch.quantize_per_tensor(normal(3), 1.0, 0, dtype).qparams.format == nq.int8


def test_where_torch_wraps_around_or_loses_nan(device):
    x = device.put(np.float32([[np.inf, 1e20, 3e9, -3e9, np.nan]]))
    y = pytorch.fake_quantize_per_channel_affine(x, [1.0], [0], 0, -128, 127)
    assert_same(device.get(y), np.float32([[127, 127, 127, -128, np.nan]]))
    codes = pytorch.quantize_per_channel(x, [1.0], [100.0], 0, "quint8").codes
    assert device.get(codes).tolist() == [[255, 255, 255, 0, 0]]


@pytest.mark.parametrize(("lowest", "highest", "clips"), [(0, 125, False), (-200, 1000, True)])
def test_the_operator_of_2019(device, lowest, highest, clips):
    x = np.random.default_rng(0).uniform(lowest, highest, (20, 20)).astype(np.float32)
    dy = normal(x.shape)
    unclamped = np.rint(x / 3) + 2
    inside = (unclamped >= 0) & (unclamped <= 255)
    assert inside.all() != clips
    y = device.get(forward(device.put(x), 3, 2, num_bits=8))
    np.testing.assert_allclose(y, (np.clip(unclamped, 0, 255) - 2) * 3, rtol=1e-6, atol=1e-6)
    quantized = pytorch.quantize_per_tensor(device.put(x), 3, 2, "quint8")
    assert_same(y, device.get(nq.dequantize(*quantized)))
    dx = backward(device.put(x), device.put(dy), 3, 2, num_bits=8)
    assert_same(device.get(dx), np.where(inside, dy, 0))


@pytest.mark.parametrize(
    ("quant_delay", "iter", "delayed"),
    [(0, 0, False), (0, -1, False), (3, 0, True), (3, 3, True), (3, 4, False)],
)
def test_quant_delay_includes_its_last_iteration(device, quant_delay, iter, delayed):
    x, dy = device.put(np.float32([1.25, 300])), device.put(np.float32([5, 7]))
    y, dx = forward(x, 1, 0, 8, quant_delay, iter), backward(x, dy, 1, 0, 8, quant_delay, iter)
    assert device.get(y).tolist() == ([1.25, 300] if delayed else [1, 255])
    assert device.get(dx).tolist() == ([5, 7] if delayed else [5, 0])
    assert not np.shares_memory(device.get(y), device.get(x))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (forward, (1, 0, 0), "num_bits must be from 1 to 32"),
        (forward, (1, 0, 33), "num_bits must be from 1 to 32"),
        (forward, (1, -1), "zero_point must be from 0 to 255"),
        (forward, (0, 0, 8, 5, 0), "scale must be positive"),
        (forward, (1, np.nan), "zero_point must be finite"),
        (forward, ([1, 1], 0), "scale must be one number"),
        (forward, (1, 0, 8, -1), "quant_delay must be at least 0"),
        (forward, (1, 0, 8, 1, -1), "iter must be at least 0"),
        (backward, (normal(2), 1, 0), "must have shape"),
        (backward, (normal(2), 1, 0, 8, 5, 0), "must have shape"),
        (pytorch.quantize_per_tensor, (1, 0, "float32"), "dtype must be one of quint8"),
        (pytorch.quantize_per_channel, ([1, 1], [0, 0], 0, "qint8"), "scale must have shape"),
        (pytorch.quantize_per_channel, (1, 0, None, "qint8"), "axis must be an integer"),
        (pytorch.fake_quantize_per_tensor_affine, (1, 0, 5, 2), "quant_max must be at least 6"),
    ],
)
def test_bad_arguments(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(normal(3), *arguments)
