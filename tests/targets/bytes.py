"""The families of packed bytes: each width and each layout."""

import zlib

import gguf
import numpy as np

import nbquant as nq
from nbquant._layouts import BY_NAME
from nbquant._ops.apply import _CACHED_BYTES
from tests.layouts import searched
from tests.layouts.data import rows_of_every_kind
from tests.layouts.test_pack import numpy_pack, random_codes
from tests.layouts.test_rowwise import numpy_rowwise
from tests.targets.table import family

_ROUNDED = [name for name in nq.LAYOUTS if name not in searched.ALWAYS]
#: No other encoder gives a search's bytes. These checksums hold every CPU to the same ones.
_CHECKSUMS = {
    "q2_k": 0xA16CEB9C,
    "q3_k": 0x187FDEE2,
    "q4_k": 0xAB2256A2,
    "q5_k": 0xAE6C8DAD,
    "q6_k": 0x4EF71C31,
    "iq4_xs": 0x88DBF712,
    "iq4_nl": 0xF76123C6,
    "q4_0": 0x09523A25,
    "q4_1": 0x968C5B2C,
    "q5_0": 0xAFF2662B,
    "q5_1": 0x08F1EF3A,
    "q8_0": 0xEE617252,
}


@family(bits=range(1, 9))
def pack(bits):
    codes = random_codes((4, 131), bits, signed=bits % 2 == 0)
    expected = numpy_pack(codes, bits)
    data, back = nq.pack(codes, bits), nq.unpack(expected, bits, 131, signed=bits % 2 == 0)
    yield
    np.testing.assert_array_equal(data, expected, strict=True)
    np.testing.assert_array_equal(back, codes, strict=True)


@family()
def range_of_many_codes():
    codes = np.zeros(_CACHED_BYTES + 3, np.int8)
    codes[-1], refusal = 16, None
    try:
        nq.pack(codes, 4)
    except ValueError as error:
        refusal = error
    yield
    assert f"not 16 at index {codes.size - 1}" in str(refusal)


def _encoded(name):
    """Values, and their owner's bytes and what it reads them as."""
    layout = BY_NAME[name].layout
    if layout.block is None:
        x = rows_of_every_kind(77)
        return x, *numpy_rowwise(x, layout.code_bits)
    x = rows_of_every_kind(3 * layout.block)
    kind = gguf.GGMLQuantizationType[name.upper()]
    data = gguf.quants.quantize(x, kind)
    return x, data, gguf.quants.dequantize(data, kind)


@family(name=_ROUNDED)
def layout(name):
    x, expected_data, expected_values = _encoded(name)
    data, values = nq.encode(x, name), nq.decode(expected_data, name, x.shape[1])
    yield
    np.testing.assert_array_equal(data, expected_data, strict=True)
    np.testing.assert_array_equal(values, expected_values, strict=True)


@family(name=_ROUNDED)
def bags(name):
    x, data, values = _encoded(name)
    indices, weights = [8, 7, 20, 8, 30], np.float32([1, -2, 0.3, 4, 5])
    sums = nq.embedding_bag(data, name, indices, [0, 3, 3], weights=weights, count=x.shape[1])
    yield
    terms = values[indices].astype(np.float64) * weights[:, None]
    expected = [terms[:3].sum(0), terms[3:3].sum(0), terms[3:].sum(0)]
    np.testing.assert_allclose(sums, expected, rtol=0, atol=2e-5)


@family(name=searched.SEARCHED)
def search(name):
    x, importance = searched.weights_and_importance(19, 512)
    data = nq.encode(x, name, importance=importance)
    yield
    searched.assert_near(searched.read_by_gguf(data, name), x, name)
    assert zlib.crc32(data) == _CHECKSUMS[name]


@family(name=searched.ALWAYS)
def searched_bytes(name):
    data = searched.any_bytes(name, 5)
    values, sums = nq.decode(data, name), nq.embedding_bag(data, name, [4, 1, 3, 0, 2], [0])
    yield
    rows = searched.read_by_gguf(data, name)
    np.testing.assert_array_equal(values, rows, strict=True)
    np.testing.assert_array_equal(sums[0], rows[4] + rows[1] + rows[3] + rows[0] + rows[2])
