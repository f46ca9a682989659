"""`Scheme`: how to choose qparams from data, and the presets."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypedDict, Unpack, cast

import numpy as np

from nbquant._arithmetic.scales import MAPPINGS, SCALE_RULES, SCALE_SOURCES, Choose
from nbquant._base import checks
from nbquant._base.blocks import Block, Granularity
from nbquant._base.dtypes import E8M0, FLOAT32
from nbquant._base.formats import Codebook, Format, FormatLike, Int, as_format
from nbquant._base.typing import (
    Arithmetic,
    BlockLike,
    Integer,
    MappingName,
    Rounding,
    ScaleFormat,
    ScaleFormatName,
    ScaleRule,
    ScaleSource,
)
from nbquant._values.descriptions import fields_of, format_fields, format_from
from nbquant._values.qparams import SCALE_FORMATS
from nbquant._values.recipe import DEFAULT_STEPS, Recipe, shared_recipe
from nbquant._values.rule import checked_rule


class _Arguments(TypedDict, total=False):
    """Those of `Scheme`, for `replace`."""

    format: FormatLike
    mapping: MappingName | None
    axis: Integer | None
    block: BlockLike
    reduce_range: bool
    scale_format: ScaleFormat
    scale_rule: ScaleRule
    min_scale: float | None
    tensor_scale: bool | float
    clip_search: bool | int
    rounding: Rounding
    arithmetic: Arithmetic
    saturate: bool
    scale_from: ScaleSource


@dataclass(frozen=True, init=False, repr=False)
class Scheme:
    """How to choose `QParams` from data.

    - `mapping`: `"affine"` (the default for integers), `"symmetric"` (the default otherwise) or
      `"float"`, which has a float zero point.
    - `axis`, `block`, `rounding`, `arithmetic` and `saturate` are those of `QParams`.
    - `reduce_range` halves an integer format's bounds.
    - `scale_format` rounds the scale before any code is computed. For `"float8_e8m0fnu"`,
      `scale_rule` picks the power of two: `"floor"`, `"ceil"`, `"even"` or `"rceil"`. Other
      narrow formats round to nearest, or with `"rceil"` up, so that nothing is clipped.
    - `min_scale` is the smallest stored scale. By default it is 2**-23 for integers, as in PyTorch,
      and otherwise as small as can be used.
    - `tensor_scale` multiplies every stored scale: a number, or True to choose it from the data.
    - `clip_search` tries narrower ranges for each block and keeps the one with the least squared
      error: the number of ranges between the whole and half of it, or True for 20.
    - `scale_from="mean_magnitude"` puts the outer levels of a binary or ternary format at each
      block's mean magnitude. By default, `"range"`, they are at its ends.

    `format` is a format, its name or its dtype. Schemes are immutable, and equal if their options
    are. Raises `ValueError` for an unknown choice or for options that do not go together, but
    `TypeError` unless `scale_format` is float32, float16, bfloat16 or a float8 dtype, or its name.

    >>> nq.Scheme("int4", "symmetric", block=32)
    Scheme(int4, 'symmetric', block=32)
    """

    format: Format
    mapping: MappingName
    axis: int | None
    block: Block
    reduce_range: bool
    scale_format: ScaleFormatName
    scale_rule: ScaleRule
    min_scale: float | None
    tensor_scale: bool | float
    clip_search: int
    rounding: Rounding
    arithmetic: Arithmetic
    saturate: bool
    scale_from: ScaleSource

    def __init__(
        self,
        format: FormatLike,
        mapping: MappingName | None = None,
        *,
        axis: Integer | None = None,
        block: BlockLike = None,
        reduce_range: bool = False,
        scale_format: ScaleFormat = "float32",
        scale_rule: ScaleRule = "floor",
        min_scale: float | None = None,
        tensor_scale: bool | float = False,
        clip_search: bool | int = False,
        rounding: Rounding = "nearest_even",
        arithmetic: Arithmetic = "divide",
        saturate: bool = True,
        scale_from: ScaleSource = "range",
    ) -> None:
        format = as_format(format)
        mappings = MAPPINGS if isinstance(format, Int) else MAPPINGS[1:]
        rule = checked_rule(format, rounding, arithmetic, saturate)
        scale_dtype = scale_format.lower() if isinstance(scale_format, str) else scale_format
        if min_scale is not None:
            min_scale = checks.positive_float32("min_scale", min_scale)
        if not isinstance(tensor_scale, bool):
            tensor_scale = checks.positive_float32("tensor_scale", tensor_scale)
        if isinstance(clip_search, bool):
            clip_search = DEFAULT_STEPS * clip_search
        self.__dict__.update(
            Granularity.checked(axis, block)._asdict(),
            format=format,
            mapping=checks.choice("mapping", mappings[0] if mapping is None else mapping, mappings),
            reduce_range=checks.flag("reduce_range", reduce_range),
            scale_format=checks.dtype("scale_format", scale_dtype, SCALE_FORMATS).name,
            scale_rule=checks.choice("scale_rule", scale_rule, SCALE_RULES),
            min_scale=min_scale,
            tensor_scale=tensor_scale,
            clip_search=checks.integer("clip_search", clip_search, 0, 1000),
            rounding=rule.rounding,
            arithmetic=rule.arithmetic,
            saturate=rule.saturate,
            scale_from=checks.choice("scale_from", scale_from, SCALE_SOURCES),
        )
        self._check_combination()
        self._write_text()

    def _check_combination(self) -> None:
        if self.reduce_range and not (isinstance(self.format, Int) and self.format.bits > 1):
            raise ValueError(f"reduce_range needs integers of 2 bits or more, not {self.format}")
        recipe = self._recipe
        rounds_up = self.scale_rule == "rceil" and recipe.scale_format != FLOAT32
        if self.scale_rule != "floor" and recipe.scale_format != E8M0 and not rounds_up:
            raise ValueError(
                f"scale_rule needs scale_format='{E8M0}', or for 'rceil' any format but float32, "
                f"not {self.scale_rule!r} with {self.scale_format!r}"
            )
        if recipe.from_mean and not _has_few_levels(recipe.rule.format):
            raise ValueError(
                "scale_from='mean_magnitude' needs a format of two or three levels, such as "
                f"'int1' or Int.between(-1, 1), not {self.format}"
            )
        if recipe.from_mean and (self.mapping != "symmetric" or self.clip_search):
            raise ValueError(
                "scale_from='mean_magnitude' needs the symmetric mapping and no clip_search, "
                f"not {self.mapping!r} and {self.clip_search}"
            )
        if self.tensor_scale is True and (
            self.mapping != "symmetric" or recipe.largest_scale > 2**16
        ):
            raise ValueError(
                "tensor_scale=True needs the symmetric mapping and a float8 or float16 "
                f"scale_format with a mantissa, not {self.mapping!r} and {self.scale_format!r}"
            )
        if recipe.smallest_scale > recipe.largest_scale:
            raise ValueError(
                f"min_scale must be at most {recipe.largest_scale:g} for {self.scale_format}, "
                f"not {recipe.smallest_scale:g}"
            )

    def replace(self, **changes: Unpack[_Arguments]) -> Scheme:
        """A scheme like this one, but for the arguments given.

        >>> nq.NF4.replace(block=128).block
        128
        """
        return dataclasses.replace(self, **cast(dict[str, Any], changes))

    def __eq__(self, other: object) -> bool:
        # Unlike a comparison of the fields, this tells tensor_scale=True from tensor_scale=1.0.
        return repr(self) == repr(other) if isinstance(other, Scheme) else NotImplemented

    def __hash__(self) -> int:
        return hash(repr(self))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A field that is newer than the pickle gets its default."""
        vars(self).update(Scheme.__init__.__kwdefaults__ or {}, **state)
        self._write_text()

    def _write_text(self) -> None:
        """A plain attribute, for `torch.compile` to read."""
        vars(self)["_text"] = json.dumps(scheme_fields(self))

    def __repr__(self) -> str:
        fields = self.__getstate__()
        arguments = [repr(fields.pop("format")), repr(fields.pop("mapping"))]
        defaults = Scheme.__init__.__kwdefaults__ or {}
        arguments += [
            f"{name}={value!r}" for name, value in fields.items() if value != defaults[name]
        ]
        return f"Scheme({', '.join(arguments)})"

    @cached_property
    def _recipe(self) -> Recipe:
        format = self.format
        if self.reduce_range and isinstance(format, Int):
            format = Int.between(format.min // 2, format.max // 2)
        return shared_recipe(
            checked_rule(format, self.rounding, self.arithmetic, self.saturate),
            Granularity(self.axis, self.block),
            Choose.of(format, self.mapping, np.dtype(self.scale_format), self.scale_rule),
            self.min_scale,
            self.tensor_scale,
            self.clip_search,
            self.scale_from == "mean_magnitude",
        )


def _has_few_levels(format: Format) -> bool:
    if isinstance(format, Codebook):
        return len(format.values) <= 3
    return isinstance(format, Int) and format.max - format.min < 3


def scheme_fields(scheme: Scheme) -> dict[str, Any]:
    """Plain data. Format version 1 has no `scale_from`, so its default is left out."""
    fields = scheme.__getstate__() | {"format": format_fields(scheme.format)}
    return {key: value for key, value in fields.items() if (key, value) != ("scale_from", "range")}


def scheme_text(scheme: Scheme) -> str:
    """Exported graphs hold this text, so its keys must stay."""
    return scheme._text  # type: ignore[attr-defined]  # noqa: SLF001


@lru_cache(maxsize=1024)
def scheme_from(text: str) -> Scheme:
    fields = fields_of(text)
    return Scheme(format_from(**fields.pop("format")), **fields)


def recipe_of(scheme: Any) -> Recipe:
    """The record inside an argument that must be a `Scheme`."""
    if type(scheme) is not Scheme:
        checks.instance("scheme", scheme, Scheme)
    return scheme._recipe  # noqa: SLF001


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
