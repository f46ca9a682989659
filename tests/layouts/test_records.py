"""A layout or an encoder that is declared wrongly is refused."""

import numpy as np
import pytest

import nbquant as nq
from nbquant._lanes import static
from nbquant._layouts import BY_NAME
from nbquant._layouts.kquants import Q6K
from nbquant._layouts.record import Codes, as_numbers, check_codes
from nbquant._layouts.search import PartedSearch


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
class Miscounted(PartedSearch):
    field: str = ""

    def fit(self, items, x, importance):
        fit, cells = super().fit(items, x, importance), items.scratch(np.dtype("int32"), 17)
        if self.field == "codes":
            return fit._replace(codes=cells)
        return fit._replace(header=fit.header | {"parts": [cells[0]] * 17})


@pytest.mark.parametrize("field", ["codes", "parts"])
def test_a_fit_must_have_the_lengths_of_the_record(monkeypatch, field):
    monkeypatch.setitem(BY_NAME, "toy", Miscounted(Q6K(), field=field))
    with pytest.raises(ValueError, match=f"{field}, not 17"):
        nq.encode(np.ones(256), "toy")
