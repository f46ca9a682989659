"""Formats: which codes exist. They are plain descriptions; `_arithmetic.codes` computes on them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from nbquant._base import checks
from nbquant._base.dtypes import UINT8
from nbquant._base.float_mode import with_subnormals
from nbquant._base.typing import DType, Specials


@dataclass(frozen=True, init=False, repr=False)
class Int:
    """The integers from `min` to `max`.

    `Int(bits)` has all the codes of that width. `narrow=True` drops the lowest one, which leaves a
    range that is symmetric about its middle.

    `bits` is from 1 to 32, or from 2 with `narrow`; another raises `ValueError`.

    >>> nq.Int(4, narrow=True).min, nq.Int(3, signed=False).max
    (-7, 7)
    >>> nq.Int.between(0, 200).dtype
    dtype('uint8')
    """

    min: int
    max: int

    def __init__(self, bits: int, signed: bool = True, narrow: bool = False) -> None:
        narrow = checks.flag("narrow", narrow)
        bits = checks.integer("bits", bits, 2 if narrow else 1, 32)
        lowest = -(1 << bits - 1) if checks.flag("signed", signed) else 0
        self.__dict__.update(min=lowest + narrow, max=lowest + (1 << bits) - 1)

    @classmethod
    def between(cls, lo: int, hi: int) -> Int:
        """The integers from `lo` to `hi`, both included."""
        lo = checks.integer("lo", lo, -(2**31), 2**32 - 2)
        hi = checks.integer("hi", hi, lo + 1, 2**31 - 1 if lo < 0 else 2**32 - 1)
        result = cls.__new__(cls)
        result.__dict__.update(min=lo, max=hi)
        return result

    @property
    def signed(self) -> bool:
        return self.min < 0

    @cached_property
    def bits(self) -> int:
        """The width that holds every code, in two's complement if any is negative."""
        if self.signed:
            return 1 + max(~self.min, self.max).bit_length()
        return self.max.bit_length()

    @property
    def narrow(self) -> bool:
        return self.bits > 1 and self == Int(self.bits, self.signed, narrow=True)

    @cached_property
    def dtype(self) -> np.dtype:
        """The dtype of the codes."""
        return _smallest_integer(self.bits, self.signed)

    @property
    def name(self) -> str:
        if self == Int(self.bits, self.signed):
            return f"{'int' if self.signed else 'uint'}{self.bits}"
        return _NAMES.get(self) or f"Int.between({self.min}, {self.max})"

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class Float:
    """A sign, an exponent and a mantissa, with subnormals.

    `bias` defaults to `2**(exponent_bits - 1) - 1`, or one more for `"fnuz"`. `specials` says which
    codes are not numbers:

    - `"ieee"`: the top exponent holds the infinities and NaNs.
    - `"fn"`: no infinities; the two codes with all magnitude bits set are NaN.
    - `"fnuz"`: no infinities and no negative zero, whose code is NaN.
    - `"none"`: every code is a number.

    There are 1 to 8 exponent bits and 0 to 22 mantissa bits; `"ieee"` needs at least 2 and 1.
    Raises `ValueError` for others, or if the largest value is beyond float32.

    >>> format = nq.Float(4, 3, specials="fn")
    >>> format, format.max
    (float8_e4m3fn, 448.0)
    """

    exponent_bits: int
    mantissa_bits: int
    _: KW_ONLY
    specials: Specials = "ieee"
    bias: int = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        specials = checks.choice("specials", self.specials, ("ieee", "fn", "fnuz", "none"))
        ieee = specials == "ieee"
        exponent_bits = checks.integer("exponent_bits", self.exponent_bits, 1 + ieee, 8)
        mantissa_bits = checks.integer("mantissa_bits", self.mantissa_bits, int(ieee), 22)
        usual_bias = (1 << exponent_bits - 1) - (specials != "fnuz")
        bias = checks.integer("bias", usual_bias if self.bias is None else self.bias, -127, 127)
        self.__dict__.update(
            exponent_bits=exponent_bits, mantissa_bits=mantissa_bits, specials=specials, bias=bias
        )
        if not 0 < self.max < 2.0**128:
            raise ValueError(
                f"the largest value of {self}, {self.max:g}, must be a float32 above 0"
            )

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def has_nan(self) -> bool:
        return self.specials != "none"

    @property
    def has_infinity(self) -> bool:
        return self.specials == "ieee"

    @property
    def max_code(self) -> int:
        """The bits of the largest finite value."""
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        return (1 << self.bits - 1) - 1 - reserved

    @property
    def max(self) -> float:
        """The largest finite value."""
        exponent, mantissa = divmod(self.max_code, 1 << self.mantissa_bits)
        if exponent == 0:
            return mantissa * self.smallest_subnormal
        return math.ldexp(1 + mantissa / (1 << self.mantissa_bits), exponent - self.bias)

    @property
    def min(self) -> float:
        return -self.max

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.bias)

    @property
    def smallest_subnormal(self) -> float:
        return math.ldexp(self.smallest_normal, -self.mantissa_bits)

    @cached_property
    def dtype(self) -> np.dtype:
        """The dtype of the codes: the format's own if it has one, else unsigned bits."""
        own = _dtype_called(self.name)
        return _smallest_integer(self.bits, signed=False) if own is None else own

    @property
    def name(self) -> str:
        return _NAMES.get(self) or (
            f"Float({self.exponent_bits}, {self.mantissa_bits}, "
            f"specials={self.specials!r}, bias={self.bias})"
        )

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, init=False, repr=False)
class Codebook:
    """From 2 to 256 float32 values in increasing order. A code is an index into them.

    Raises `ValueError` unless the values are finite and strictly increasing as float32.

    >>> ternary = nq.Codebook([-1, 0, 1])
    >>> ternary.bits, ternary.max
    (2, 1.0)
    """

    values: tuple[float, ...]

    @with_subnormals()
    def __init__(self, values: Iterable[float]) -> None:
        try:
            with np.errstate(over="ignore"):
                table = np.array([float(value) for value in values], np.float32)
        except (TypeError, ValueError):
            raise TypeError("values must be a flat sequence of numbers") from None
        if not 2 <= table.size <= 256:
            raise ValueError(f"values must hold 2 to 256 numbers, not {table.size}")
        if not (np.isfinite(table).all() and (table[:-1] < table[1:]).all()):
            raise ValueError(f"values must be finite and increasing as float32, not {table}")
        self.__dict__.update(values=tuple((table + 0).tolist()))

    @property
    def min(self) -> float:
        return self.values[0]

    @property
    def max(self) -> float:
        return self.values[-1]

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @property
    def dtype(self) -> np.dtype:
        return UINT8

    @property
    def name(self) -> str:
        return _NAMES.get(self) or f"Codebook({list(self.values)})"

    def __repr__(self) -> str:
        return self.name


#: Any format, for annotations and `isinstance`.
Format: TypeAlias = Int | Float | Codebook
#: A format, its name, or its NumPy or ml_dtypes dtype.
FormatLike: TypeAlias = Format | str | DType


def _smallest_integer(bits: int, signed: bool) -> np.dtype:
    return np.dtype(f"{'i' if signed else 'u'}{1 if bits <= 8 else 2 if bits <= 16 else 4}")


def _dtype_called(name: str) -> np.dtype | None:
    kind = np.float16 if name == "float16" else getattr(ml_dtypes, name, None)
    return None if kind is None else np.dtype(kind)


int2, uint2 = Int(2), Int(2, signed=False)
int4, uint4 = Int(4), Int(4, signed=False)
int8, uint8 = Int(8), Int(8, signed=False)
int16, uint16 = Int(16), Int(16, signed=False)
int32 = Int(32)

float8_e4m3fn = Float(4, 3, specials="fn")
float8_e4m3fnuz = Float(4, 3, specials="fnuz")
float8_e5m2 = Float(5, 2)
float8_e5m2fnuz = Float(5, 2, specials="fnuz")
float6_e2m3fn = Float(2, 3, specials="none")
float6_e3m2fn = Float(3, 2, specials="none")
float4_e2m1fn = Float(2, 1, specials="none")

#: NormalFloat, from QLoRA (Dettmers et al., 2023).
nf4 = Codebook(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ]
)

#: Every name but `intN` and `uintN`, in lower case. If ml_dtypes or NumPy has a dtype of a float
#: format's name, its codes have that dtype.
NAMED: dict[str, Format] = {
    "float8_e4m3fn": float8_e4m3fn,
    "float8_e4m3fnuz": float8_e4m3fnuz,
    "float8_e5m2": float8_e5m2,
    "float8_e5m2fnuz": float8_e5m2fnuz,
    "float6_e2m3fn": float6_e2m3fn,
    "float6_e3m2fn": float6_e3m2fn,
    "float4_e2m1fn": float4_e2m1fn,
    "float8_e3m4": Float(3, 4),
    "float8_e4m3": Float(4, 3),
    "float8_e4m3b11fnuz": Float(4, 3, specials="fnuz", bias=11),
    "float16": Float(5, 10),
    "bfloat16": Float(8, 7),
    "nf4": nf4,
}
#: A format with several names goes by the first.
_NAMES = {format: name for name, format in reversed(NAMED.items())}
#: The float formats whose codes have a dtype of their own, by that dtype.
BY_DTYPE = {f.dtype: f for f in NAMED.values() if isinstance(f, Float) and f.dtype.kind != "u"}


def as_format(format: Any) -> Format:
    """The format that a format, a name or a dtype stands for."""
    if isinstance(format, Int | Float | Codebook):
        return format
    if isinstance(format, str):
        name = format.lower()
    elif foreign_name := checks.foreign_dtype_name(format):
        name = foreign_name
    elif isinstance(format, np.dtype) or (
        isinstance(format, type) and (issubclass(format, np.generic) or hasattr(format, "dtype"))
    ):
        name = np.dtype(format).name
    else:
        raise TypeError(
            f"format must be an Int, Float or Codebook, a name or a dtype, not {format!r}"
        )
    if name in NAMED:
        return NAMED[name]
    if (match := re.fullmatch(r"(u?)int([0-9]{1,2})", name)) and 1 <= int(match[2]) <= 32:
        return Int(int(match[2]), signed=not match[1])
    raise ValueError(
        f"format must be int1 to int32, uint1 to uint32, {', '.join(NAMED)}, not {format!r}"
    )
