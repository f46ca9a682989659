import ml_dtypes
import numpy as np
import pytest

import nbquant as nq


def numpy_pack(codes, bits):
    planes = (codes.astype(np.int64)[..., None] >> np.arange(bits)) & 1
    stream = planes.reshape(*codes.shape[:-1], codes.shape[-1] * bits)
    return np.packbits(stream.astype(np.uint8), axis=-1, bitorder="little")


def random_codes(shape, bits, signed):
    lowest = -(1 << bits - 1) if signed else 0
    codes = np.random.default_rng(bits).integers(lowest, lowest + (1 << bits), shape)
    return codes.astype(np.int8 if signed else np.uint8)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", range(1, 9))
def test_pack_is_a_little_endian_bit_stream_per_row(device, bits, signed):
    for shape in [(1,), (3, 5), (2, 3, 64), (4, 131), (0, 9), (3, 0)]:
        codes = random_codes(shape, bits, signed)
        data = nq.pack(device.put(codes), bits)
        np.testing.assert_array_equal(device.get(data), numpy_pack(codes, bits), strict=True)
        back = nq.unpack(data, bits, shape[-1], signed=signed)
        np.testing.assert_array_equal(device.get(back), codes, strict=True)


@pytest.mark.parametrize("shape", [(3, 50_001), (200_000,), (9000, 13)])
@pytest.mark.parametrize("bits", [3, 4])
def test_pack_across_threads(bits, shape):
    codes = random_codes(shape, bits, signed=True)
    data = nq.pack(codes, bits)
    np.testing.assert_array_equal(data, numpy_pack(codes, bits))
    np.testing.assert_array_equal(nq.unpack(data, bits, shape[-1], signed=True), codes)


def test_pack_takes_lists_strided_arrays_and_narrow_dtypes():
    assert nq.pack([1, 2, 15], 4).tolist() == [0x21, 0x0F]
    assert nq.pack(np.array([1, -2], ml_dtypes.int4), 4).tolist() == [0xE1]
    assert nq.pack(np.array([0.5, -6], ml_dtypes.float4_e2m1fn), 4).tolist() == [0xF1]
    assert nq.unpack([0x21, 0xFF], 4, 3).tolist() == [1, 2, 15]
    assert nq.pack([True, False, True], 1).tolist() == [0b101]
    codes = random_codes((6, 10), 4, signed=False)
    np.testing.assert_array_equal(nq.pack(codes.T[::-1], 4), numpy_pack(codes.T[::-1], 4))


def test_unpack_into_the_buffer_that_holds_the_bytes():
    codes = random_codes((4000,), 4, signed=False)
    buffer = np.zeros(4000, np.uint8)
    buffer[:2000] = numpy_pack(codes, 4)
    np.testing.assert_array_equal(nq.unpack(buffer[:2000], 4, 4000, out=buffer), codes)


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ([[0, 1], [16, 2]], r"from 0 to 15, not 16 at index \(1, 0\)"),
        ([0, -9], "from -8 to 7, not -9 at index 1"),
        ([-1, 8], "from -8 to 7, not 8 at index 1"),
    ],
)
def test_pack_refuses_codes_that_would_lose_bits(device, codes, message):
    with pytest.raises(ValueError, match=message):
        nq.pack(device.put(np.array(codes, np.int8)), 4)


def test_a_large_array_is_checked_too():
    codes = np.zeros(5_000_001, np.uint8)
    codes[-1] = 16
    with pytest.raises(ValueError, match="not 16 at index 5000000"):
        nq.pack(codes, 4)


def test_bad_arguments():
    with pytest.raises(ValueError, match="bits must be from 1 to 8, not 9"):
        nq.pack([1], 9)
    with pytest.raises(ValueError, match="at least one axis"):
        nq.pack(1, 4)
    with pytest.raises(TypeError, match="not float32"):
        nq.pack(np.ones(2, np.float32), 4)
    with pytest.raises(TypeError, match="data must be an array of uint8"):
        nq.unpack([256], 4, 2)
    with pytest.raises(ValueError, match="must have 3 bytes a row for count=5 and bits=4, not 2"):
        nq.unpack(np.zeros(2, np.uint8), 4, 5)


@pytest.mark.parametrize(
    "format", ["int4", "uint4", "uint2", "int7", "int8", "float4_e2m1fn", "float6_e2m3fn", "nf4"]
)
def test_packed_bytes_are_not_read_as_codes(device, format):
    x = np.random.default_rng(0).standard_normal((3, 40), np.float32)
    codes, qp = nq.quantize_dynamic(x, nq.Scheme(format, axis=0))
    data = device.put(nq.pack(codes, qp.format.bits))
    if device.name == "cpu":
        with pytest.raises(ValueError, match="unpack them first"):
            nq.dequantize(data, qp)
    else:
        assert np.isnan(device.get(nq.dequantize(data, qp))).any(1).all()


@pytest.mark.parametrize("columns", [33, 64, 65, 200])
def test_packed_groups_do_not_fit_their_scales(columns):
    x = np.random.default_rng(0).standard_normal((3, columns), np.float32)
    codes, qp = nq.quantize_dynamic(x, nq.Scheme("uint4", block=32))
    with pytest.raises(ValueError, match=r"scale must have shape|unpack them first"):
        nq.dequantize(nq.pack(codes, 4), qp)


def test_qparams_of_a_reduced_range_read_codes_of_the_whole():
    assert nq.dequantize(np.uint8([255]), nq.QParams("uint7", 2, 5)).tolist() == [500]
