"""The families of packed bytes: each width and each layout."""

from unittest import mock

import gguf
import numpy as np

import nbquant as nq
from nbquant._layouts import BY_NAME
from nbquant._ops.apply import _CACHED_BYTES
from tests.layouts import q6_k
from tests.layouts.data import rows_of_every_kind
from tests.layouts.test_pack import numpy_pack, random_codes
from tests.layouts.test_rowwise import numpy_rowwise
from tests.support import normal
from tests.targets.table import family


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


@family(name=nq.LAYOUTS)
def layout(name):
    x, expected_data, expected_values = _encoded(name)
    data, values = nq.encode(x, name), nq.decode(expected_data, name, x.shape[1])
    yield
    np.testing.assert_array_equal(data, expected_data, strict=True)
    np.testing.assert_array_equal(values, expected_values, strict=True)


@family(name=nq.LAYOUTS)
def bags(name):
    x, data, values = _encoded(name)
    indices, weights = [8, 7, 20, 8, 30], np.float32([1, -2, 0.3, 4, 5])
    sums = nq.embedding_bag(data, name, indices, [0, 3, 3], weights=weights, count=x.shape[1])
    yield
    terms = values[indices].astype(np.float64) * weights[:, None]
    expected = [terms[:3].sum(0), terms[3:3].sum(0), terms[3:].sum(0)]
    np.testing.assert_allclose(sums, expected, rtol=0, atol=2e-5)


@family()
def search():
    x = normal((19, 256))
    with mock.patch.dict(BY_NAME, toy=q6_k.ENCODER):
        data = nq.encode(x, "toy")
        values = nq.decode(data, "toy")
    yield
    expected = gguf.quants.dequantize(data, gguf.GGMLQuantizationType.Q6_K)
    np.testing.assert_array_equal(expected, q6_k.numpy_values(x))
    np.testing.assert_array_equal(values, expected, strict=True)
