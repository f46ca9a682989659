"""What a scheme's name means for a weight matrix. `report` and `compress` share it."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

import nbquant as nq
from nbquant._base import checks
from nbquant._base.typing import ScaleFormatName
from nbquant.checkpoint._tensor import Tensor

GroupSize: TypeAlias = int | Literal["channel", "128x128"] | None

TILE, TILES = 128, "128x128"

PRESETS: dict[str, nq.Scheme] = {
    name.lower(): value for name in nq.__all__ if isinstance(value := getattr(nq, name), nq.Scheme)
}
_ALIASES = {"fp8": "float8_e4m3fn", "fp4": "float4_e2m1fn"}
_GROUP_SIZES = (128, 64, 32)


@dataclass(frozen=True)
class Options:
    """The choices that a name leaves open. A preset takes only `clip_search`."""

    group_size: GroupSize = None
    asymmetric: bool = False
    clip_search: bool = False

    def __post_init__(self) -> None:
        checks.flag("asymmetric", self.asymmetric)
        checks.flag("clip_search", self.clip_search)
        size = self.group_size
        is_count = isinstance(size, numbers.Integral) and not isinstance(size, bool) and size > 0
        if not (is_count or size in (None, "channel", TILES)):
            raise ValueError(
                f"the group size must be a positive integer or 'channel', or {TILES!r} for tiles, "
                f"not {size!r}"
            )


def named_scheme(name: str, options: Options, tensors: Sequence[Tensor]) -> nq.Scheme | None:
    """The scheme that `name` stands for in a model of `tensors`, or None if it is unknown.

    Formats of 8 bits or more get a scale per channel, and narrower ones a scale per group.
    """
    if name in PRESETS:
        return PRESETS[name].replace(clip_search=options.clip_search)
    try:
        format = nq.Scheme(_ALIASES.get(name, name)).format
    except ValueError:
        return None
    affine = isinstance(format, nq.Int) and (options.asymmetric or not format.signed)
    scheme = nq.Scheme(format, "affine" if affine else "symmetric", clip_search=options.clip_search)
    size = options.group_size or ("channel" if format.bits >= 8 else fitting_group_size(tensors))
    if isinstance(size, str):
        return scheme.replace(block=(TILE, TILE)) if size == TILES else scheme.replace(axis=0)
    return scheme.replace(block=size)


def with_scales_as(dtype: str, scheme: nq.Scheme) -> nq.Scheme:
    """Keeps scales in the model's float type, as checkpoints do, unless the format fixes theirs."""
    is_preset = scheme.replace(clip_search=False) in PRESETS.values()
    # A 16-bit scale would spoil codes that are more precise than it is.
    if is_preset or scheme.format.bits > 8 or dtype == "float64":
        return scheme
    return scheme.replace(scale_format=cast(ScaleFormatName, dtype))


def fitting_group_size(tensors: Sequence[Tensor]) -> int:
    """The largest usual size that divides every matrix's rows, or else those of the most values."""
    matrices = [tensor for tensor in tensors if len(tensor.shape) == 2]
    return max(_GROUP_SIZES, key=lambda g: sum(m.size for m in matrices if m.shape[1] % g == 0))
