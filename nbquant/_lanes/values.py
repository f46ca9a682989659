"""`Lanes`, and the NumPy-like functions on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from nbquant._base.dtypes import BOOL, INT32, unsigned
from nbquant._lanes.emitter import current_emitter
from nbquant._lanes.intrinsics import I32

Operand: TypeAlias = "Lanes | float"


def llvm_type(dtype: np.dtype, width: int = 1) -> Any:
    if dtype.kind == "f":
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if width == 1 else ir.VectorType(element, width)


def _instruction(**by_kind: str) -> Callable[[Lanes, Operand], Lanes]:
    """An operator that emits the instruction listed under its operands' dtype kind."""

    def emit(left: Lanes, right: Operand) -> Lanes:
        a, b = _matched(left, right)
        instruction = getattr(current_emitter().builder, by_kind[a.dtype.kind])
        return Lanes(instruction(a.value, b.value), a.dtype)

    return emit


def _comparison(symbol: str) -> Callable[[Lanes, Operand], Lanes]:
    def emit(left: Lanes, right: Operand) -> Lanes:
        a, b = _matched(left, right)
        builder = current_emitter().builder
        if a.dtype.kind == "f":
            compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if a.dtype.kind == "i" else builder.icmp_unsigned
        return Lanes(compare(symbol, a.value, b.value), BOOL)

    return emit


class Lanes:
    """A scalar or a SIMD vector of bools, integers, float32 or float64, in a traced function.

    Both operands of an operator must have one dtype: a Python number takes the other's, and
    anything else needs `to`. Scalars broadcast. Integers wrap, and `//` and `%` truncate.
    """

    def __init__(self, value: Any, dtype: np.dtype) -> None:
        self.value = value
        self.dtype = dtype
        self.width: int = value.type.count if isinstance(value.type, ir.VectorType) else 1

    __add__ = __radd__ = _instruction(f="fadd", i="add", u="add")
    __sub__ = _instruction(f="fsub", i="sub", u="sub")
    __floordiv__ = _instruction(i="sdiv", u="udiv")
    __mod__ = _instruction(i="srem", u="urem")
    __and__ = _instruction(b="and_", i="and_", u="and_")
    __or__ = _instruction(b="or_", i="or_", u="or_")
    __xor__ = _instruction(b="xor", i="xor", u="xor")
    __lshift__ = _instruction(i="shl", u="shl")
    __rshift__ = _instruction(i="ashr", u="lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    def __mul__(self, other: Operand) -> Lanes:
        a, b = _matched(self, other)
        emitter = current_emitter()
        multiply = emitter.multiply if a.dtype.kind == "f" else emitter.builder.mul
        return Lanes(multiply(a.value, b.value), a.dtype)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Lanes:
        a, b = _matched(self, other)
        return Lanes(current_emitter().divide(a.value, b.value), a.dtype)

    def __rsub__(self, other: float) -> Lanes:
        return constant(other, self.dtype) - self

    def __rtruediv__(self, other: float) -> Lanes:
        return constant(other, self.dtype) / self

    def __neg__(self) -> Lanes:
        return -0.0 - self if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __abs__(self) -> Lanes:
        return (self.bits & (_sign_bit(self.dtype) - 1)).view(self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("lanes have no value while a kernel compiles: use where()")

    def __getitem__(self, lanes: int | slice | Iterable[int]) -> Lanes:
        """The lanes at fixed positions."""
        builder = current_emitter().builder
        if isinstance(lanes, int | slice):
            lanes = np.atleast_1d(np.arange(self.width)[lanes]).tolist()
        picks = list(lanes)
        if self.width == 1:
            return self.broadcast(len(picks))
        if len(picks) == 1:
            return Lanes(builder.extract_element(self.value, I32(picks[0])), self.dtype)
        order = constant(picks, INT32).value
        return Lanes(builder.shuffle_vector(self.value, self.value, order), self.dtype)

    def known_integer(self) -> int | None:
        """One lane's value, if it is a constant of the trace."""
        return int(self.value.constant) if isinstance(self.value, ir.Constant) else None

    def broadcast(self, width: int) -> Lanes:
        if self.width == width:
            return self
        if self.width != 1:
            raise TypeError(f"cannot broadcast {self.width} lanes to {width}")
        if isinstance(self.value, ir.Constant):
            return Lanes(llvm_type(self.dtype, width)([self.value] * width), self.dtype)
        emitter = current_emitter()
        single = emitter.vector([self.value])
        order = constant([0] * width, INT32).value
        return Lanes(emitter.builder.shuffle_vector(single, single, order), self.dtype)

    def to(self, dtype: np.dtype) -> Lanes:
        """Converts the values. A float must be in the range of an integer `dtype`."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        widens = dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if self.dtype.kind == "f" and dtype.kind == "f":
            name = "fpext" if widens else "fptrunc"
        elif self.dtype.kind == "f":
            if dtype.itemsize < 4:
                return self.to(INT32).to(dtype)
            name = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            name = "sitofp" if self.dtype.kind == "i" else "uitofp"
        elif widens:
            name = "sext" if self.dtype.kind == "i" else "zext"
        else:
            name = "trunc"
        convert = getattr(current_emitter().builder, name)
        return Lanes(convert(self.value, llvm_type(dtype, self.width)), dtype)

    def view(self, dtype: np.dtype) -> Lanes:
        """Reinterprets the bits; the width changes if the item size does."""
        bits = self.width * (1 if self.dtype == BOOL else 8 * self.dtype.itemsize)
        result = llvm_type(dtype, bits // (8 * dtype.itemsize))
        return Lanes(current_emitter().builder.bitcast(self.value, result), dtype)

    @property
    def bits(self) -> Lanes:
        return self.view(unsigned(self.dtype))

    def fold(self, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """Combines all the lanes into one, in a fixed tree."""
        half = self.width // 2
        return combine(self[:half], self[half:]).fold(combine) if half else self


def constant(value: float | list[int] | list[float], dtype: np.dtype) -> Lanes:
    """A scalar, or a vector with one lane for each item of a list."""
    if not isinstance(value, list):
        number = float(dtype.type(value)) if dtype.kind == "f" else int(value)
        return Lanes(llvm_type(dtype)(number), dtype)
    items = [constant(item, dtype) for item in value]
    if len(items) == 1:
        return items[0]
    return Lanes(llvm_type(dtype, len(items))([item.value for item in items]), dtype)


def iota(width: int, dtype: np.dtype = INT32) -> Lanes:
    return constant(list(range(width)), dtype)


def concatenate(first: Lanes, second: Lanes) -> Lanes:
    """Joins two values of one width."""
    emitter = current_emitter()
    if first.width == 1:
        return Lanes(emitter.vector([first.value, second.value]), first.dtype)
    order = iota(2 * first.width).value
    return Lanes(emitter.builder.shuffle_vector(first.value, second.value, order), first.dtype)


def _matched(*operands: Operand, width: int = 1) -> list[Lanes]:
    """The operands as lanes of one dtype and width."""
    lanes = [operand for operand in operands if isinstance(operand, Lanes)]
    dtype = lanes[0].dtype
    if any(other.dtype != dtype for other in lanes):
        raise TypeError(f"operands mix dtypes: {[str(other.dtype) for other in lanes]}")
    width = max(width, *(other.width for other in lanes))
    return [
        (operand if isinstance(operand, Lanes) else constant(operand, dtype)).broadcast(width)
        for operand in operands
    ]


def where(condition: Lanes, if_true: Operand, if_false: Operand) -> Lanes:
    a, b = _matched(if_true, if_false, width=condition.width)
    choice = condition.broadcast(a.width).value
    return Lanes(current_emitter().select(choice, a.value, b.value), a.dtype)


def minimum(x: Lanes, bound: Operand) -> Lanes:
    """The smaller one; `bound` if they are equal or either is NaN."""
    return where(x < bound, x, bound)


def maximum(x: Lanes, bound: Operand) -> Lanes:
    """The larger one; `bound` if they are equal or either is NaN."""
    return where(x > bound, x, bound)


def clamp(x: Lanes, lowest: Operand, highest: Operand) -> Lanes:
    """NaN becomes `lowest`."""
    return minimum(maximum(x, lowest), highest)


def saturate(x: Lanes, dtype: np.dtype) -> Lanes:
    """Converts int32 to the nearest integer of 8 or 16 bits."""
    limits = np.iinfo(dtype)
    return _narrowed(x, dtype, lambda: clamp(x, limits.min, limits.max).to(dtype))


def shrink(x: Lanes, dtype: np.dtype) -> Lanes:
    """`x.to(dtype)` for int32 that are known to fit, which x86 does in fewer instructions."""
    return _narrowed(x, dtype, lambda: x.to(dtype)) if current_emitter().packs else x.to(dtype)


def _narrowed(x: Lanes, dtype: np.dtype, portable: Callable[[], Lanes]) -> Lanes:
    if x.dtype != INT32 or dtype.itemsize > 2:
        raise TypeError(f"only int32 is narrowed, to 8 or 16 bits: not {x.dtype} to {dtype}")
    emitter, bits = current_emitter(), 8 * dtype.itemsize
    return Lanes(
        emitter.saturate(x.value, bits, dtype.kind == "i", lambda: portable().value), dtype
    )


def _math(name: str) -> Callable[..., Lanes]:
    def emit(*operands: Operand) -> Lanes:
        lanes = _matched(*operands)
        return Lanes(current_emitter().math(name, *(x.value for x in lanes)), lanes[0].dtype)

    return emit


rint = _math("rint")
floor = _math("floor")
ceil = _math("ceil")
trunc = _math("trunc")
fma = _math("fma")
#: `a * b + c`, fused only where that is fast. The product must be exact, so the bits are the same.
add_exact_product = _math("fmuladd")
#: The same for any product, where a CPU without FMA may give other bits.
multiply_add = _math("fmuladd")


def _sign_bit(dtype: np.dtype) -> int:
    return 1 << (8 * dtype.itemsize - 1)


def copysign(magnitude: Operand, sign: Lanes) -> Lanes:
    a, b = _matched(magnitude, sign)
    return (abs(a).bits | (b.bits & _sign_bit(b.dtype))).view(a.dtype)


def isnan(x: Lanes) -> Lanes:
    return x != x


def isfinite(x: Lanes) -> Lanes:
    # Unlike `abs`, this need not keep the bits of a NaN, and is free on a GPU.
    return _math("fabs")(x) < np.inf
