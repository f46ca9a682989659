"""A layout that is only declared runs on every device."""

import gguf
import numpy as np
import pytest

import nbquant as nq
from nbquant._lanes import static
from nbquant._layouts import BY_NAME
from nbquant._layouts.record import Codes, as_numbers, check_codes
from tests.layouts import q6_k
from tests.support import normal


@pytest.fixture(autouse=True)
def _named(monkeypatch):
    monkeypatch.setitem(BY_NAME, "toy", q6_k.ENCODER)


def read_by_gguf(data):
    return gguf.quants.dequantize(data, gguf.GGMLQuantizationType.Q6_K)


def any_bytes(rows):
    data = np.random.default_rng(0).integers(0, 256, (rows, 2, 210), np.uint8)
    data[..., -2:] = normal((rows, 2, 1), "float16").view(np.uint8)
    return data.reshape(rows, -1)


def test_any_bytes_decode_as_in_gguf(device):
    data = any_bytes(9)
    values = device.get(nq.decode(device.put(data), "toy"))
    assert values.tobytes() == read_by_gguf(data).tobytes()


def test_bags(device):
    data = any_bytes(9)
    sums, rows = nq.embedding_bag(device.put(data), "toy", [8, 1, 3], [0, 2]), read_by_gguf(data)
    np.testing.assert_array_equal(device.get(sums), [rows[8] + rows[1], rows[3]])


def test_gguf_reads_what_a_search_found(device):
    x = normal((19, 256)) * np.geomspace(1e-3, 10, 256, dtype=np.float32)
    x[3] = 0
    data = device.get(nq.encode(device.put(x), "toy"))
    np.testing.assert_array_equal(read_by_gguf(data), q6_k.numpy_values(x))


def test_a_search_names_the_first_row_that_it_refuses(device):
    x = normal((19, 256))
    x[[11, 17], 5] = np.nan
    with pytest.raises(ValueError, match="row 11 of x must be finite, not nan in column 5"):
        nq.encode(device.put(x), "toy")


@pytest.mark.parametrize(
    ("fields", "block", "message"),
    [
        ([Codes(3)], 32, "1, 2, 4 or 8 bits"),
        ([Codes(4, run=8)], 32, "a run of 1, 16"),
        ([Codes(2, run=16)], 32, "whole runs"),
        ([Codes(4, run=16)], None, "whole runs"),
        ([Codes(4), Codes(1)], 32, "shift=4"),
        ([Codes(8), Codes(1, shift=8)], 32, "1 to 8 bits"),
        ([Codes(2), Codes(1, shift=2)], None, "in one field"),
    ],
)
def test_a_record_that_would_be_misread_is_refused(fields, block, message):
    with pytest.raises(ValueError, match=message):
        check_codes(fields, block)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", ">f4", "bool"])
def test_a_number_that_would_be_written_as_other_bits_is_refused(dtype):
    with pytest.raises(TypeError, match="a field must be"):
        as_numbers(np.dtype(dtype))


@static
class Miscounted(q6_k.PeakSearch):
    field: str

    def fit(self, items, x):
        fit, cells = super().fit(items, x), items.scratch(np.dtype("int32"), 17)
        if self.field == "codes":
            return fit._replace(codes=cells)
        return fit._replace(header=fit.header | {"scales": cells})


@pytest.mark.parametrize("field", ["codes", "scales"])
def test_a_fit_must_have_the_lengths_of_the_record(monkeypatch, field):
    monkeypatch.setitem(BY_NAME, "toy", Miscounted(q6_k.Q6K(), field))
    with pytest.raises(ValueError, match=f"{field}, not 17"):
        nq.encode(np.ones(256), "toy")
