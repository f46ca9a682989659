"""`Scheme`: how to choose qparams from data, and the presets."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from nbquant._arithmetic.scales import MAPPINGS, SCALE_RULES, Choose, Limits, middle, reach
from nbquant._arithmetic.statistics import Extremes, LargestMagnitude
from nbquant._arithmetic.step import Step, as_operand
from nbquant._base import checks
from nbquant._base.blocks import Block, Granularity
from nbquant._base.dtypes import E8M0
from nbquant._base.float_mode import with_subnormals
from nbquant._base.formats import Format, FormatLike, Int, as_format
from nbquant._values.qparams import SCALE_FORMATS
from nbquant._values.rule import Rule, checked_rule

_SMALLEST_NORMAL = 2.0**-126


@dataclass(frozen=True, init=False, repr=False)
class Scheme:
    """How to choose `QParams` from data.

    - `mapping`: `"affine"` (the default for integers), `"symmetric"` (the default otherwise) or
      `"float"`, which has a float zero point.
    - `axis`, `block`, `rounding`, `arithmetic` and `saturate` are those of `QParams`.
    - `reduce_range` halves an integer format's bounds.
    - `scale_format` rounds the scale before any code is computed. For `"float8_e8m0fnu"`,
      `scale_rule` picks the power of two: `"floor"`, `"ceil"`, `"even"` or `"rceil"`.
    - `min_scale` is the smallest stored scale. By default it is 2**-23 for integers, as in PyTorch,
      and otherwise as small as can be used.
    - `tensor_scale` multiplies every stored scale: a number, or True to choose it from the data.
    - `clip_search` tries narrower ranges for each block and keeps the one with the least squared
      error: the number of ranges between the whole and half of it, or True for 20.
    """

    format: Format
    mapping: str
    axis: int | None
    block: Block
    reduce_range: bool
    scale_format: str
    scale_rule: str
    min_scale: float | None
    tensor_scale: bool | float
    clip_search: int
    rounding: str
    arithmetic: str
    saturate: bool

    def __init__(
        self,
        format: FormatLike,
        mapping: str | None = None,
        *,
        axis: int | None = None,
        block: Block = None,
        reduce_range: bool = False,
        scale_format: Any = "float32",
        scale_rule: str = "floor",
        min_scale: float | None = None,
        tensor_scale: bool | float = False,
        clip_search: bool | int = False,
        rounding: str = "nearest_even",
        arithmetic: str = "divide",
        saturate: bool = True,
    ) -> None:
        format = as_format(format)
        mappings = MAPPINGS if isinstance(format, Int) else MAPPINGS[1:]
        rule = checked_rule(format, rounding, arithmetic, saturate)
        if isinstance(scale_format, str):
            scale_format = scale_format.lower()
        if min_scale is not None:
            min_scale = checks.positive_float32("min_scale", min_scale)
        if not isinstance(tensor_scale, bool):
            tensor_scale = checks.positive_float32("tensor_scale", tensor_scale)
        if isinstance(clip_search, bool):
            clip_search = 20 * clip_search
        self.__dict__.update(
            Granularity.checked(axis, block)._asdict(),
            format=format,
            mapping=checks.choice("mapping", mappings[0] if mapping is None else mapping, mappings),
            reduce_range=checks.flag("reduce_range", reduce_range),
            scale_format=checks.dtype("scale_format", scale_format, SCALE_FORMATS).name,
            scale_rule=checks.choice("scale_rule", scale_rule, SCALE_RULES),
            min_scale=min_scale,
            tensor_scale=tensor_scale,
            clip_search=checks.integer("clip_search", clip_search, 0, 1000),
            rounding=rule.rounding,
            arithmetic=rule.arithmetic,
            saturate=rule.saturate,
        )
        self._check_combination()

    def _check_combination(self) -> None:
        if self.reduce_range and not (isinstance(self.format, Int) and self.format.bits > 1):
            raise ValueError(f"reduce_range needs integers of 2 bits or more, not {self.format}")
        if self.scale_rule != "floor" and self._scale_dtype != E8M0:
            raise ValueError(f"scale_rule needs scale_format='{E8M0}', not {self.scale_format!r}")
        if self.tensor_scale is True and (
            self.mapping != "symmetric" or self._largest_scale > 2**16
        ):
            raise ValueError(
                "tensor_scale=True needs the symmetric mapping and a float8 or float16 "
                f"scale_format with a mantissa, not {self.mapping!r} and {self.scale_format!r}"
            )
        if self._smallest_scale > self._largest_scale:
            raise ValueError(
                f"min_scale must be at most {self._largest_scale:g} for {self.scale_format}, "
                f"not {self._smallest_scale:g}"
            )

    def replace(self, **changes: Any) -> Scheme:
        """A scheme like this one, but for the arguments given."""
        return dataclasses.replace(self, **changes)

    def __eq__(self, other: object) -> bool:
        # Unlike a comparison of the fields, this tells tensor_scale=True from tensor_scale=1.0.
        return repr(self) == repr(other) if isinstance(other, Scheme) else NotImplemented

    def __hash__(self) -> int:
        return hash(repr(self))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        fields = self.__getstate__()
        arguments = [repr(fields.pop("format")), repr(fields.pop("mapping"))]
        defaults = Scheme.__init__.__kwdefaults__ or {}
        arguments += [
            f"{name}={value!r}" for name, value in fields.items() if value != defaults[name]
        ]
        return f"Scheme({', '.join(arguments)})"

    @cached_property
    def _granularity(self) -> Granularity:
        return Granularity(self.axis, self.block)

    @cached_property
    def _scale_dtype(self) -> np.dtype:
        return np.dtype(self.scale_format)

    @property
    def _largest_scale(self) -> float:
        return float(ml_dtypes.finfo(self._scale_dtype).max)

    @cached_property
    def _rule(self) -> Rule:
        format = self.format
        if self.reduce_range and isinstance(format, Int):
            format = Int.between(format.min // 2, format.max // 2)
        return checked_rule(format, self.rounding, self.arithmetic, self.saturate)

    @cached_property
    def _choose(self) -> Choose:
        return Choose.of(self._rule.format, self.mapping, self._scale_dtype, self.scale_rule)

    @cached_property
    def _limits_by_dtype(self) -> dict[np.dtype, Limits]:
        return {}

    def _limits(self, dtype: np.dtype) -> Limits:
        """The operands of `_choose`, for statistics of `dtype`."""
        if dtype not in self._limits_by_dtype:
            format = self._rule.format
            if self.mapping == "symmetric" and middle(format) % 1 and abs(middle(format)) > 2**23:
                raise ValueError(f"the middle of {format} must be a float32, for its zero point")
            with with_subnormals():
                limits = Limits.of(format, self._choose, self._smallest_scale, dtype)
            self._limits_by_dtype[dtype] = limits
        return self._limits_by_dtype[dtype]

    @cached_property
    @with_subnormals()
    def _smallest_scale(self) -> float:
        """`min_scale` or its default, raised to a usable value of the scale format."""
        plain = self._scale_dtype != E8M0 and self.tensor_scale is False
        wanted = self.min_scale or (2.0**-23 if isinstance(self.format, Int) and plain else 0.0)
        # A whole scale must not underflow, nor its reciprocal overflow.
        usable = 2.0**-149 if self.arithmetic == "divide" else _SMALLEST_NORMAL
        if not isinstance(self.tensor_scale, bool):
            usable /= self.tensor_scale
        limits = ml_dtypes.finfo(self._scale_dtype)
        lowest = max(
            float(limits.smallest_subnormal), 0 if self._scale_dtype == E8M0 else _SMALLEST_NORMAL
        )
        wanted = max(wanted, usable, lowest)
        exponent = max(math.frexp(wanted)[1] - 1, limits.minexp)
        spacing = math.ldexp(1, exponent - limits.nmant)
        return math.ceil(wanted / spacing) * spacing

    @np.errstate(over="ignore")
    def _tensor_scale_limits(self, dtype: np.dtype) -> tuple[int, int]:
        """The operands of `ChooseTensorScale`."""
        divisor = reach(self._rule.format) * self._largest_scale
        smallest = _SMALLEST_NORMAL / min(self._smallest_scale, 1)
        return as_operand(divisor, dtype), as_operand(smallest, dtype)

    def _statistic(self, dtype: np.dtype) -> Step:
        """The reduction that the choice of scales starts from."""
        if self.mapping != "symmetric":
            return Extremes(dtype)
        is_mx = self.block is not None and self._scale_dtype == E8M0
        return LargestMagnitude(dtype, not is_mx)


def _mx(format: str, **options: Any) -> Scheme:
    return Scheme(format, "symmetric", block=32, scale_format=E8M0, **options)


MXFP8 = _mx("float8_e4m3fn")
MXFP8_E5M2 = _mx("float8_e5m2")
MXFP6_E2M3 = _mx("float6_e2m3fn")
MXFP6_E3M2 = _mx("float6_e3m2fn")
MXFP4 = _mx("float4_e2m1fn")
#: Its elements are fixed-point numbers with six fraction bits.
MXINT8 = _mx("int8", tensor_scale=2.0**-6)
NVFP4 = Scheme(
    "float4_e2m1fn",
    block=16,
    scale_format="float8_e4m3fn",
    min_scale=2.0**-6,
    tensor_scale=True,
    arithmetic="reciprocal",
)
NF4 = Scheme("nf4", block=64, arithmetic="reciprocal")
