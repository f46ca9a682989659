"""The ways in which a checkpoint's config says that its weights are quantized."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

#: The rows and columns that share a scale. None is a whole axis.
Tile: TypeAlias = tuple[int | None, int | None]

QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "mxfp8-quantized", "nvfp4-pack-quantized"),
    *("mixed-precision", "dense", None),
)
_WIDTHS = {"int": range(1, 9), "float": (4, 8)}
_WHOLE: Tile = (None, None)


@dataclass(frozen=True)
class Encoding:
    """Two that are equal read the same tensors as the same values."""

    #: "int" or "float".
    type: str
    bits: int
    tile: Tile
    symmetric: bool = True
    #: NVFP4 divides all scales of a weight by one more.
    has_global_scale: bool = False
    #: The modules that it is for: names, `re:` patterns and classes.
    targets: tuple[str, ...] = field(default=(), compare=False)


def quantization_entries(config: dict[str, Any]) -> list[tuple[str, Any]]:
    """The keys and values that say that a model, or its language model, is quantized."""
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    return [(key, part[key]) for part in parts for key in QUANTIZATION_KEYS if part.get(key)]


def quantization_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a model's config that describes its quantization. Empty if there is none."""
    return next((_object(settings, key) for key, settings in quantization_entries(config)), {})


def encodings_in(settings: dict[str, Any]) -> list[Encoding]:
    """Raises `ValueError` if any part of `settings` cannot be decoded."""
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        return _of_compressed_tensors(settings)
    if method == "fp8":
        tile = _tile(settings.get("weight_block_size") or [128, 128], "weight_block_size")
        return [Encoding("float", 8, tile), Encoding("float", 8, _WHOLE)]
    _refuse(f"its quant_method is {method!r}, and only 'compressed-tensors' and 'fp8' are read")


def aimed_at(module: str, encodings: Sequence[Encoding]) -> list[Encoding]:
    """The one that a loader prefers by name, or else all: a checkpoint does not record classes."""
    by_target = {target: encoding for encoding in encodings for target in encoding.targets}
    if module in by_target:
        return [by_target[module]]
    for target in sorted(by_target):
        try:
            if target.startswith("re:") and re.match(target[3:], module):
                return [by_target[target]]
        except (re.error, RecursionError, OverflowError) as error:
            _refuse(f"the target {target!r} is not a valid regex: {error}")
    return list(encodings)


def cannot_decode(reason: str) -> ValueError:
    return ValueError(f"the model is quantized, and cannot be decoded: {reason}")


def _of_compressed_tensors(settings: dict[str, Any]) -> list[Encoding]:
    sparsity = _object(settings.get("sparsity_config") or {}, "sparsity_config")
    if sparsity.get("format", "dense") != "dense":
        _refuse(f"it is stored sparse, as {sparsity['format']!r}")
    if settings.get("transform_config"):
        _refuse("its weights are rotated by a transform_config")
    named = _object(settings.get("config_groups") or {}, "config_groups")
    groups = [_object(group, f"config group {name!r}") for name, group in named.items()]
    for format in (part.get("format") for part in (settings, *groups)):
        if format not in _FORMATS:
            _refuse(f"its format is {format!r}")
    return [_of_group(group) for group in groups if group.get("weights") is not None]


def _of_group(group: dict[str, Any]) -> Encoding:
    weights, targets = _object(group["weights"], "weights"), group.get("targets", [])
    kind, bits = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8)
    symmetric = bool(weights.get("symmetric", True))
    if not (isinstance(targets, list) and all(isinstance(target, str) for target in targets)):
        _refuse("its targets must be a list of names")
    if not (_is_count(bits) and bits in _WIDTHS.get(kind, ())):
        _refuse(f"its weights are of type {kind!r} with {bits!r} bits")
    if kind == "float" and not symmetric:
        _refuse("its float codes have zero points")
    if weights.get("actorder") in (True, "group", "dynamic"):
        _refuse("its columns are reordered by activation (actorder)")
    has_global_scale = kind == "float" and weights.get("strategy") == "tensor_group"
    return Encoding(kind, bits, _tile_of(weights), symmetric, has_global_scale, tuple(targets))


def _tile_of(weights: dict[str, Any]) -> Tile:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    match weights.get("strategy") or implied:
        case "tensor":
            return _WHOLE
        case "channel":
            return 1, None
        case "group" | "tensor_group" if _is_count(size):
            return 1, size
        case "block":
            return _tile(weights.get("block_structure"), "block_structure")
        case strategy:
            _refuse(f"its strategy is {strategy!r}, with the group_size {size!r}")


def _tile(sides: Any, key: str) -> Tile:
    if not (isinstance(sides, list) and len(sides) == 2 and all(map(_is_count, sides))):
        _refuse(f"its {key} must be two positive integers, not {sides!r}")
    return sides[0], sides[1]


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        _refuse(f"its {name} must be a JSON object")
    return value


def _refuse(reason: str) -> NoReturn:
    raise cannot_decode(reason)
