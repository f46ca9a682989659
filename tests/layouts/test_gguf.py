import ml_dtypes
import numpy as np
import pytest

import nbquant as nq
from tests.layouts.data import rows_of_every_kind

gguf = pytest.importorskip("gguf")

BLOCK_BYTES = {"q8_0": 34, "q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "mxfp4": 17}


def ggml_type(layout):
    return gguf.GGMLQuantizationType[layout.upper()]


def assert_same_as_gguf(device, x, layout):
    expected = gguf.quants.quantize(x.astype(np.float32), ggml_type(layout))
    data = nq.encode(device.put(x), layout)
    np.testing.assert_array_equal(device.get(data), expected, strict=True)
    values = device.get(nq.decode(data, layout))
    assert values.tobytes() == gguf.quants.dequantize(expected, ggml_type(layout)).tobytes()


@pytest.mark.parametrize("layout", BLOCK_BYTES)
def test_bytes_and_values_equal_gguf_py(device, layout):
    x = rows_of_every_kind(96)
    assert nq.encode(device.put(x), layout).shape == (len(x), 3 * BLOCK_BYTES[layout])
    assert_same_as_gguf(device, x, layout)
    negative_zeros = np.where(x[8:10] > 0, x[8:10], np.float32(-0.0))
    assert_same_as_gguf(device, negative_zeros, layout)


@pytest.mark.parametrize("layout", BLOCK_BYTES)
def test_large_bfloat16_tensors(layout):
    x = np.random.default_rng(1).standard_normal((3, 101, 1056)).astype(ml_dtypes.bfloat16)
    expected = gguf.quants.quantize(x.astype(np.float32), ggml_type(layout))
    np.testing.assert_array_equal(nq.encode(x, layout), expected)


def test_mxfp4_scales_just_below_powers_of_two(device):
    powers = np.ldexp(np.float32(1), [-100, -33, -16, -9, -2, -1, 0, 1, 2, 3, 5, 16, 17, 65, 120])
    peaks = (powers.view(np.uint32)[:, None] - np.arange(48, dtype=np.uint32)).view(np.float32)
    data = device.get(nq.encode(device.put(np.repeat(peaks.reshape(-1, 1), 32, 1)), "mxfp4"))
    rounded_log2 = np.log2(peaks.ravel().astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal(data[:, 0], np.floor(rounded_log2) + 125)


@pytest.mark.parametrize("layout", BLOCK_BYTES)
def test_any_bytes_decode_as_in_gguf_py(device, layout):
    data = np.random.default_rng(2).integers(0, 256, (256, BLOCK_BYTES[layout]), np.uint8)
    data[:, 0] = np.arange(256)
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(data, ggml_type(layout))
    np.testing.assert_array_equal(device.get(nq.decode(device.put(data), layout)), expected)


def test_a_gguf_file_round_trips(tmp_path):
    x = rows_of_every_kind(64)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for layout in BLOCK_BYTES:
        writer.add_tensor(layout, nq.encode(x, layout), raw_dtype=ggml_type(layout))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    tensors = gguf.GGUFReader(tmp_path / "model.gguf").tensors
    assert [tensor.name for tensor in tensors] == list(BLOCK_BYTES)
    for tensor in tensors:
        assert tensor.shape.tolist() == [64, len(x)]
        kind = tensor.tensor_type
        expected = gguf.quants.dequantize(gguf.quants.quantize(x, kind), kind)
        np.testing.assert_array_equal(nq.decode(tensor.data, kind.name), expected)
