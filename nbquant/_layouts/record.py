"""The fields of a block's bytes. A record names them in order, and has no padding."""

from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import NamedTuple, TypeAlias

import numpy as np

from nbquant._base.dtypes import COMPUTE_DTYPE, INTEGERS, UINT8
from nbquant._lanes import Buffer, Lanes
from nbquant._layouts.bits import load_bits

#: The most values that a device reads or writes as one piece.
WIDEST_PIECE = 16


class Numbers(NamedTuple):
    """An array, such as the scales of a block's parts."""

    dtype: np.dtype
    length: int


class Codes(NamedTuple):
    """`bits` bits of each value's code, from bit `shift` up.

    A byte holds codes that are `run` values apart, the first in its lowest bits. So `Codes(4)` has
    values 0 and 1 in its first byte, and `Codes(4, run=16)` has 0 and 16, then 1 and 17.
    """

    #: 1, 2, 4 or 8. Other widths take two fields.
    bits: int
    #: 1, or a power of two from `WIDEST_PIECE` up.
    run: int = 1
    shift: int = 0

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1

    def values_in(self, byte: Lanes) -> list[Lanes]:
        """The indices of the values whose codes a byte holds."""
        first = (byte & -self.run) * self.per_byte + (byte & self.run - 1)
        return [first + i * self.run for i in range(self.per_byte)]

    def unpacked(self, data: np.ndarray) -> np.ndarray:
        """On the host: from the field's bytes in each row to these bits of the row's codes."""
        runs = data.reshape(len(data), -1, self.run)
        codes = np.stack([runs >> place & self.mask for place in range(0, 8, self.bits)], 2)
        return codes.reshape(len(data), -1) << self.shift

    def packed(self, codes: np.ndarray) -> np.ndarray:
        """The inverse of `unpacked`. Zeros pad a row to a whole byte."""
        own = np.pad(
            codes >> self.shift & self.mask, ((0, 0), (0, -codes.shape[1] % self.per_byte))
        )
        runs = own.reshape(len(codes), -1, self.per_byte, self.run)
        return reduce(or_, (runs[:, :, i] << i * self.bits for i in range(self.per_byte)))

    def load(self, data: Buffer, at: Lanes, width: int, count: Lanes | None) -> Lanes:
        """These bits of the codes from `at` on, in their places."""
        if self.run == 1:
            return load_bits(data, at, width, self.bits, count) << self.shift
        which_run = at >> self.run.bit_length() - 1
        byte = (which_run >> self.per_byte.bit_length() - 1) * self.run + (at & self.run - 1)
        place = (which_run & self.per_byte - 1) * self.bits
        return (data.load(byte, width, count) >> place.to(UINT8) & self.mask) << self.shift


#: A dtype stands for one number.
Field: TypeAlias = np.dtype | Numbers | Codes
Record: TypeAlias = Mapping[str, Field]


def as_numbers(field: np.dtype | Numbers) -> Numbers:
    """Refuses a dtype that kernels would take for its bits."""
    numbers = field if isinstance(field, Numbers) else Numbers(field, 1)
    if numbers.dtype not in (*INTEGERS, *COMPUTE_DTYPE):
        raise TypeError(
            f"a field must be an integer or a float of 16 bits or more, not {numbers.dtype}"
        )
    return numbers


def check_codes(fields: list[Codes], block: int | None) -> None:
    """Refuses fields that the traversals would misread. They come lowest bits first."""
    shift = 0
    for field in fields:
        is_run = field.run >= WIDEST_PIECE and field.run.bit_count() == 1
        if field.bits not in (1, 2, 4, 8) or not (is_run or field.run == 1):
            raise ValueError(f"{field} must have 1, 2, 4 or 8 bits, and a run of 1, 16, 32, ...")
        if field.run > 1 if block is None else block % (field.run * field.per_byte):
            raise ValueError(f"a block of {block} values does not fill whole runs of {field}")
        if field.shift != shift:
            raise ValueError(f"{field} must have shift={shift}, to follow the lower bits")
        shift += field.bits
    if not 0 < shift <= 8 or (block is None and len(fields) > 1):
        raise ValueError("a code must have 1 to 8 bits, in one field if a row is a block")
