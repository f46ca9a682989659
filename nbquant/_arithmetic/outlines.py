"""What a kernel knows of a format when it is compiled.

A model may have a codebook, bounds or an exponent bias for each layer. Those numbers are operands,
so that all the formats of one outline share their kernels. The standard formats are compiled in.
"""

from typing import Any, TypeAlias

import numpy as np

from nbquant._arithmetic.codebooks import CodebookCodes, search_table
from nbquant._arithmetic.codes import FloatCodes, IntCodes, is_moderate, is_wide
from nbquant._base.formats import NAMED, Codebook, Float, Format, Int
from nbquant._lanes import Static, static

Codes: TypeAlias = IntCodes | FloatCodes | CodebookCodes


class Outline(Static):
    def operands(self, format: Any, rounding: str, dtype: np.dtype) -> tuple[Any, ...]:
        """The ints and host arrays that complete it, for a kernel that computes in `dtype`."""
        raise NotImplementedError

    def codes(self, operands: tuple[Any, ...], saturate: bool) -> Codes:
        """The format's arithmetic, in a kernel that was given those operands."""
        raise NotImplementedError


@static
class _Standard(Outline):
    format: Format

    def operands(self, format: Format, rounding: str, dtype: np.dtype) -> tuple[()]:
        return ()

    def codes(self, operands: tuple[Any, ...], saturate: bool) -> Codes:
        if isinstance(self.format, Float):
            return FloatCodes(self.format, saturate)
        if isinstance(self.format, Int):
            return IntCodes.of(self.format)
        return CodebookCodes(self.format.bits, self.format)


@static
class _AnyBounds(Outline):
    dtype: np.dtype
    is_wide: bool

    def operands(self, format: Int, rounding: str, dtype: np.dtype) -> tuple[int, int]:
        return format.min, format.max

    def codes(self, operands: tuple[Any, ...], saturate: bool) -> IntCodes:
        return IntCodes(self.dtype, self.is_wide, *operands)


@static
class _AnyBias(Outline):
    #: The same fields with the usual bias.
    usual: Float

    def operands(self, format: Float, rounding: str, dtype: np.dtype) -> tuple[int]:
        return (self.usual.bias - format.bias,)

    def codes(self, operands: tuple[Any, ...], saturate: bool) -> FloatCodes:
        return FloatCodes(self.usual, saturate, *operands)


@static
class _AnyEntries(Outline):
    bits: int

    def operands(self, format: Codebook, rounding: str, dtype: np.dtype) -> tuple[np.ndarray]:
        return (search_table(format, rounding, dtype),)

    def codes(self, operands: tuple[Any, ...], saturate: bool) -> CodebookCodes:
        return CodebookCodes(self.bits, *operands)


def outline_of(format: Format) -> Outline:
    if format in NAMED.values():
        return _Standard(format)
    if isinstance(format, Codebook):
        return _AnyEntries(format.bits)
    if isinstance(format, Int):
        is_standard = format.narrow or format == Int(format.bits, format.signed)
        return _Standard(format) if is_standard else _AnyBounds(format.dtype, is_wide(format))
    # A format near the ends of float32 needs other arithmetic, which depends on its bias.
    if is_moderate(format) and format.exponent_bits < 8:
        usual = Float(format.exponent_bits, format.mantissa_bits, specials=format.specials)
        if usual != format and is_moderate(usual):
            return _AnyBias(usual)
    return _Standard(format)
