import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import nbquant as nq
from nbquant.compat import caffe2
from tests.layouts.data import rows_of_every_kind
from tests.layouts.test_pack import numpy_pack

BITS = {"rowwise8": 8, "rowwise4": 4, "rowwise2": 2}
TORCH_NAMES = {"rowwise8": "byte", "rowwise4": "4bit", "rowwise2": "2bit"}


def numpy_rowwise(x, bits):
    """The bytes, and the values that they stand for."""
    x = x.astype(np.float32)
    lo, hi = x.min(-1, keepdims=True) + 0, x.max(-1, keepdims=True)
    if bits == 8:
        scale, bias, inverse = (hi - lo) / 255, lo, 255 / (hi - lo + np.float32(1e-8))
    else:
        bias = lo.astype(np.float16) + 0
        scale = ((hi - bias) / (2**bits - 1)).astype(np.float16)
        scale[scale == 0] = 1
        inverse = 1 / scale.astype(np.float32)
    codes = np.clip(np.rint((x - bias) * inverse), 0, 2**bits - 1)
    header = np.ascontiguousarray(np.concatenate([scale, bias], -1)).view(np.uint8)
    values = codes.astype(np.float64) * scale + bias
    return np.concatenate([numpy_pack(codes, bits), header], -1), values.astype(np.float32)


@pytest.mark.parametrize("layout", BITS)
def test_bytes_and_values_follow_the_formula_at_any_width_and_rank(device, layout):
    for width in (1, 3, 16, 37, 130):
        table = rows_of_every_kind(width)
        for x in (table[8], table, table[:36].reshape(4, 9, width)):
            expected_data, expected_values = numpy_rowwise(x, BITS[layout])
            data = nq.encode(device.put(x), layout)
            np.testing.assert_array_equal(device.get(data), expected_data, strict=True)
            values = device.get(nq.decode(data, layout, width))
            np.testing.assert_array_equal(values, expected_values, strict=True)


@pytest.mark.parametrize("layout", BITS)
def test_bytes_and_values_equal_torch(layout):
    torch = pytest.importorskip("torch")
    ops, name = torch.ops.quantized, TORCH_NAMES[layout]
    for width in (4, 100, 3000):
        x = rows_of_every_kind(width)[3:]
        packed = getattr(ops, f"embedding_bag_{name}_prepack")(torch.from_numpy(x))
        np.testing.assert_array_equal(nq.encode(x, layout), packed.numpy())
        unpacked = getattr(ops, f"embedding_bag_{name}_unpack")(packed)
        np.testing.assert_array_equal(nq.decode(packed.numpy(), layout), unpacked.numpy())


def test_caffe2_operators(device):
    x = rows_of_every_kind(11)[:36].reshape(2, 18, 11)
    expected_data, expected_values = numpy_rowwise(x, 8)
    data = caffe2.float_to_fused_8bit_rowwise_quantized(device.put(x))
    assert data.shape == (2, 18, 11 + 8)
    np.testing.assert_array_equal(device.get(data), expected_data)
    values = caffe2.fused_8bit_rowwise_quantized_to_float(data)
    np.testing.assert_array_equal(device.get(values), expected_values)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_dtypes(device, dtype):
    x = rows_of_every_kind(20).astype(dtype)
    expected_data, expected_values = numpy_rowwise(x, 4)
    data = nq.encode(device.put(x), "rowwise4")
    np.testing.assert_array_equal(device.get(data), expected_data)
    values = device.get(nq.decode(data, "rowwise4", dtype=dtype))
    np.testing.assert_array_equal(values, expected_values.astype(dtype), strict=True)


@pytest.mark.parametrize("layout", BITS)
def test_a_zero_bias_is_positive_whatever_the_order_of_zeros(device, layout):
    x = np.array([[0.0, -0.0, 1, 1], [-0.0, 0.0, 1, 1], [-0.0, -0.0, 1, 1]], np.float32)
    data = device.get(nq.encode(device.put(x), layout))
    assert (data == data[0]).all()
    assert not data[:, -2:].any()


def test_strided_input_is_encoded_in_slabs():
    x = np.random.default_rng(0).standard_normal((70, 3, 12_000), np.float32)[::-1, :, ::2]
    np.testing.assert_array_equal(nq.encode(x, "rowwise8"), numpy_rowwise(x, 8)[0])
    x[65, 2, 7] = np.nan
    with pytest.raises(ValueError, match=r"row \(65, 2\) of x must be finite, not nan in column 7"):
        nq.encode(x, "rowwise8")


def test_memory_mapped_tables_are_never_loaded(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (40_000, 512))
    x[:] = np.random.default_rng(0).standard_normal((1, 512)) * np.arange(1, 40_001)[:, None]
    out = np.lib.format.open_memmap(tmp_path / "data.npy", "w+", np.uint8, (40_000, 264))

    def encode_and_look_up():
        assert nq.encode(x[:, ::2], "rowwise8", out=out) is out
        table = np.load(tmp_path / "data.npy", mmap_mode="r")
        return nq.embedding_bag(table, "rowwise8", [39_999], [0])

    encode_and_look_up()
    tracemalloc.start()
    row = encode_and_look_up()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes
    np.testing.assert_array_equal(row, numpy_rowwise(x[-1:, ::2], 8)[1])


def test_empty_tables(device):
    assert nq.encode(device.put(np.zeros((0, 6), np.float32)), "rowwise4").shape == (0, 7)
    data = nq.encode(device.put(np.zeros((2, 0), np.float32)), "rowwise8")
    np.testing.assert_array_equal(device.get(data), np.zeros((2, 8), np.uint8))
    assert nq.decode(data, "rowwise8").shape == (2, 0)
