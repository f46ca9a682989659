"""The two ways to multiply by a packed weight: as floats, or as bytes with exact sums.

Inputs are prepared a *chunk* of columns at a time, as a *record* of 32-bit words for each row.
Each word meets one vector of weights, its *operand*. A *span* of columns is summed in registers,
and then added to the row's totals. So the order of the sums is the same for any tile and thread.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbquant._base.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, UINT16
from nbquant._lanes import Buffer, Lanes, Static, clamp, constant, maximum, rint, static, where
from nbquant._lanes.control import loop
from nbquant._lanes.values import multiply_add, shrink
from nbquant.cpu._capabilities import DotProduct
from nbquant.nn._dots import add_pairs, add_products, in_pairs, in_turn, widen_pairs
from nbquant.nn._packed.decoders import Coding, Line, Matrix
from nbquant.nn._packed.fields import Place
from nbquant.nn._packed.planes import EACH_BYTE, STEP

#: With no more columns than this, any sum of products of bytes is exact even as a float32.
LONGEST_SPAN = 512
_SHORTEST_SPAN = 16
_LARGEST_INPUT = 127
#: Half of the steps that a limited pair may have, before it is rounded up by one.
LARGEST_MEAN = 63
#: A panel's operands for so many columns take 32 KiB as floats, and half of that as bytes.
_FLOAT_CHUNK, _BYTE_CHUNK = 128, 256


class Multiplier(Static):
    span: int
    limits_pairs: bool
    #: That of the operands and the sums.
    dtype: np.dtype
    #: To prepare a row takes about as long as to multiply it by so many panels.
    preparing = 0.2

    @property
    def chunk(self) -> int:
        return _FLOAT_CHUNK

    @property
    def group(self) -> int:
        """The inputs that share a scale, if they are quantized."""
        return STEP

    @property
    def depth(self) -> int:
        """The columns in a word."""
        return 1

    @property
    def record(self) -> int:
        """The words in a record."""
        return self.chunk

    def prepare(self, x: Buffer, record: Buffer) -> None:
        """`x` is a chunk of one row, which loads as float32."""
        raise NotImplementedError

    def operands(self, matrix: Matrix, place: Place, column: Lanes, count: int) -> Iterator[Lanes]:
        """Those of `count` columns."""
        raise NotImplementedError

    def line(self, matrix: Matrix, place: Place, column: Lanes) -> Line:
        """What the operands of a span leave out."""
        raise NotImplementedError

    def start(self, record: Buffer, span: Lanes) -> Lanes:
        """What a span's sum starts from."""
        raise NotImplementedError

    def add(
        self, sums: Sequence[Lanes], words: Sequence[Buffer], operands: Iterator[Lanes]
    ) -> Sequence[Lanes]:
        """For each row, adds the products of the operands and as many of its words."""
        raise NotImplementedError

    def total(self, total: Lanes, sums: Lanes, line: Line, record: Buffer, span: Lanes) -> Lanes:
        """Adds a span's sums."""
        raise NotImplementedError


class InputRounding(NamedTuple):
    #: The most inputs that share a scale: a power of two, from 32 up.
    group: int = LONGEST_SPAN
    #: For weights of 8 bits: whether the scale also covers the sum of each two neighbours. Their
    #: products then fit int16, which takes x86 without VNNI a quarter fewer instructions.
    limits_pairs: bool = False


def multiplier_for(coding: Coding, rounding: InputRounding | None, path: DotProduct) -> Multiplier:
    (bits, part, lowest, is_proportional), quantizes = coding, rounding is not None
    if rounding and lowest is not None and part >= _SHORTEST_SPAN:
        return Bytes(
            path, bits, lowest, min(part, rounding.group), rounding.limits_pairs and bits == 8
        )
    scales_sums = is_proportional and part >= _SHORTEST_SPAN
    return Floats(quantizes, scales_sums, min(part, _FLOAT_CHUNK) if scales_sums else _FLOAT_CHUNK)


def _quantized(x: Lanes, limits_pairs: bool = False) -> tuple[Lanes, Lanes]:
    """Whole numbers, and their scale, which is finite only if all of `x` is."""
    sizes, largest = abs(x).view(INT32), _LARGEST_INPUT
    if limits_pairs:
        half, largest = x * 0.5, LARGEST_MEAN
        means = half + half[[lane ^ 1 for lane in range(x.width)]]
        sizes = maximum(abs(half).view(INT32), abs(means).view(INT32))
    peak = sizes.fold(maximum).view(FLOAT32)
    scale = maximum(constant(float(np.finfo(FLOAT32).tiny), FLOAT32), peak / largest)
    steps = rint(clamp(x * (1 / scale), -_LARGEST_INPUT, _LARGEST_INPUT))
    # A tiny scale would make subnormal products, which are slow.
    return steps, where(peak == 0, 0.0, scale)


@static
class Floats(Multiplier):
    """Its operands are the weight's values."""

    #: If so, inputs are rounded as for `Bytes`.
    quantizes: bool
    #: If so, the operands lack their scale, which saves a product for each.
    scales_sums: bool
    span: int

    dtype, limits_pairs = FLOAT32, False

    def prepare(self, x: Buffer, record: Buffer) -> None:
        for at in loop(0, self.chunk, STEP):
            values = x.load(at, STEP)
            record.store(at, operator.mul(*_quantized(values)) if self.quantizes else values)

    def operands(self, matrix: Matrix, place: Place, column: Lanes, count: int) -> Iterator[Lanes]:
        return matrix.values(place, column, count, not self.scales_sums)

    def line(self, matrix: Matrix, place: Place, column: Lanes) -> Line:
        decoder, numbers = matrix.decoder, matrix.numbers
        return Line(decoder.line(numbers, place, column).scale if self.scales_sums else None)

    def start(self, record: Buffer, span: Lanes) -> Lanes:
        return constant(0, FLOAT32)

    def add(
        self, sums: Sequence[Lanes], words: Sequence[Buffer], operands: Iterator[Lanes]
    ) -> Sequence[Lanes]:
        for i, w in enumerate(operands):
            sums = [multiply_add(x.load(i), w, old) for x, old in zip(words, sums, strict=True)]
        return sums

    def total(self, total: Lanes, sums: Lanes, line: Line, record: Buffer, span: Lanes) -> Lanes:
        return multiply_add(sums, line.scale, total) if self.scales_sums else total + sums


#: What a record of `Bytes` has for each span, after its codes. The last is an int32.
_SCALE, _SUM, _SCALED_SUM, _START, _FACTORS = range(5)


@static
class Bytes(Multiplier):
    """Its operands are the weight's codes. Each span of an input is int8, with a scale.

    With `q` for the inputs and `c` for the codes, a span adds, in the terms of `Line`:

        (sum q c  +  (lowest - zero) * sum q) * scale * x_scale  +  minimum * x_scale * sum q
    """

    path: DotProduct
    bits: int
    lowest: int
    span: int
    limits_pairs: bool

    dtype, preparing = INT32, 1.3

    @property
    def chunk(self) -> int:
        return max(self.span, _BYTE_CHUNK)

    @property
    def group(self) -> int:
        return self.span

    @property
    def depth(self) -> int:
        return 4 if self._paired_run else self.path.depth

    @property
    def record(self) -> int:
        return self.chunk // self.depth + self.chunk // self.span * _FACTORS

    @property
    def _paired_run(self) -> int:
        """How many pairs of products int16 holds, if the path can add them so."""
        largest = (1 if self.limits_pairs else 2) * _LARGEST_INPUT * ((1 << self.bits) - 1)
        return np.iinfo(INT16).max // largest if self.path.pairs else 0

    @property
    def _lowered(self) -> int:
        """What is taken from each code, for an instruction that multiplies only signed bytes."""
        return 128 if self.bits == 8 and self.path.operands[0] == INT8 else 0

    def _factors(self, record: Buffer, span: Lanes) -> Buffer:
        return record.view(FLOAT32, self.chunk // self.depth + span * _FACTORS)

    def prepare(self, x: Buffer, record: Buffer) -> None:
        for span in loop(0, self.chunk // self.span):
            steps, scale = _quantized(x.load(span * self.span, self.span), self.limits_pairs)
            codes = steps.to(INT32)
            count, factors = codes.fold(operator.add), self._factors(record, span)
            if self.depth == 4:
                stored = shrink(codes, INT8)
            else:
                order = [quad + i for quad in range(0, self.span, 4) for i in (0, 2, 1, 3)]
                stored = shrink(codes, INT16)[order]
            record.view(stored.dtype).store(span * self.span, stored)
            factors.store(_SCALE, scale)
            factors.store(_SUM, count.to(FLOAT32))
            factors.store(_SCALED_SUM, count.to(FLOAT32) * scale)
            factors.view(INT32).store(_START, count * (self.lowest + self._lowered))

    def operands(self, matrix: Matrix, place: Place, column: Lanes, count: int) -> Iterator[Lanes]:
        for quad in matrix.quads(place, column, count):
            if self.depth == 4:
                yield (quad ^ self._lowered * EACH_BYTE).view(INT32)
            else:
                halves = quad.view(UINT16)
                yield from ((halves & 255).view(INT32), (halves >> 8).view(INT32))

    def line(self, matrix: Matrix, place: Place, column: Lanes) -> Line:
        return matrix.decoder.line(matrix.numbers, place, column)

    def start(self, record: Buffer, span: Lanes) -> Lanes:
        return self._factors(record, span).view(INT32).load(_START)

    def add(
        self, sums: Sequence[Lanes], words: Sequence[Buffer], operands: Iterator[Lanes]
    ) -> Sequence[Lanes]:
        path = in_pairs(self.path) if self._paired_run else self.path
        dtype = UINT8 if self.depth == 4 else INT16
        # Each product is of a vector of weights and a word of each row.
        products: Iterator[Any] = (
            [(w.view(dtype), x.view(INT32).load(i).broadcast(w.width).view(dtype)) for x in words]
            for i, w in enumerate(operands)
        )
        for first in products:
            if self._paired_run <= 1:
                rows = zip(sums, first, strict=True)
                sums = [in_turn(path, add_products(path, old, *p)) for old, p in rows]
                continue
            pairs = [add_pairs(path, None, *product) for product in first]
            for later in itertools.islice(products, self._paired_run - 1):
                rows = zip(pairs, later, strict=True)
                pairs = [in_turn(path, add_pairs(path, old, *p)) for old, p in rows]
            sums = [widen_pairs(path, old, new) for old, new in zip(sums, pairs, strict=True)]
        return sums

    def total(self, total: Lanes, sums: Lanes, line: Line, record: Buffer, span: Lanes) -> Lanes:
        factors, centered = self._factors(record, span), sums.to(FLOAT32)
        if line.zero is not None:
            centered = multiply_add(-line.zero.to(FLOAT32), factors.load(_SUM), centered)
        if line.minimum is not None:
            total = multiply_add(line.minimum, factors.load(_SCALED_SUM), total)
        return multiply_add(centered, line.scale * factors.load(_SCALE), total)
