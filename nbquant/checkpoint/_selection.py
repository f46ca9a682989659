"""Decides, from a checkpoint's config and headers alone, what happens to each tensor."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nbquant as nq
from nbquant.checkpoint._modules import is_expert, is_ignored_by, reason_to_keep
from nbquant.checkpoint._schemes import (
    PRESETS,
    Options,
    fitting_group_size,
    named_scheme,
    with_scales_as,
)
from nbquant.checkpoint._tensor import Tensor, matches

SCHEMES = (*(f"int{bits}" for bits in range(2, 9)), "fp8", "mxfp8", "mxfp4", "nvfp4")

_QUANTIZED_ENDINGS = (".weight_packed", ".weight_scale", ".weight_scale_inv", ".qweight")


@dataclass(frozen=True)
class Selection:
    scheme: nq.Scheme
    layers: list[Tensor]
    #: Every other tensor, and why it stays as it is.
    kept: dict[Tensor, str]
    #: The float type that the source is loaded in.
    dtype: str


def check_choices(scheme: str, options: Options) -> None:
    if scheme not in SCHEMES:
        raise ValueError(f"the scheme must be one of {', '.join(SCHEMES)}, not {scheme!r}")
    if options.asymmetric and not scheme.startswith("int"):
        raise ValueError(f"only integer schemes can be asymmetric, not {scheme}")
    if scheme in PRESETS and options.group_size not in (None, size := PRESETS[scheme].block):
        raise ValueError(f"the group size of {scheme} is always {size}, not {options.group_size}")


def check_unquantized(tensors: Sequence[Tensor], config: dict[str, Any], path: Path) -> None:
    for key in ("quantization_config", "compression_config", "quantization"):
        if config.get(key):
            raise ValueError(f"the model is already quantized: {path} has a {key}")
    for tensor in tensors:
        is_narrow_float = tensor.dtype.startswith(("F4", "F6", "F8"))
        is_coded_weight = tensor.name.endswith(".weight") and not tensor.is_float
        if is_narrow_float or is_coded_weight or tensor.name.endswith(_QUANTIZED_ENDINGS):
            raise ValueError(
                f"the model is already quantized: it has {tensor.name} ({tensor.dtype})"
            )


def select(
    tensors: Sequence[Tensor],
    config: dict[str, Any],
    name: str,
    options: Options,
    ignore: Sequence[str],
) -> Selection:
    reasons = {t: reason_to_keep(t, config) or _reason_to_ignore(t, ignore) for t in tensors}
    warn_of_idle_patterns(tensors, ignore)
    candidates = [tensor for tensor, reason in reasons.items() if reason is None]
    if any(map(is_expert, candidates)):
        options = _options_for_experts(name, options, candidates)
    scheme = named_scheme(name, options, candidates)
    assert scheme is not None
    if isinstance(scheme.block, int):
        reasons.update(_misfits(candidates, scheme.block))
    layers = [tensor for tensor in candidates if reasons[tensor] is None]
    kept = {tensor: reason for tensor, reason in reasons.items() if reason}
    if not layers:
        found = "; ".join(dict.fromkeys(kept.values())) or "nothing"
        raise ValueError(f"the model has no layer that {name} can compress. It has: {found}")
    dtype = _model_dtype(config, layers)
    return Selection(with_scales_as(dtype, scheme), layers, kept, dtype)


def warn_of_idle_patterns(tensors: Sequence[Tensor], patterns: Sequence[str]) -> None:
    for pattern in patterns:
        # A tied head is often missing from the file, and is always left alone.
        is_used = any(is_ignored_by(tensor.name, pattern) for tensor in tensors)
        if not (is_used or matches("lm_head", pattern)):
            warnings.warn(f"the pattern {pattern!r} matches no tensor", stacklevel=5)


def _reason_to_ignore(tensor: Tensor, patterns: Sequence[str]) -> str | None:
    return next((f"ignored by {p!r}" for p in patterns if is_ignored_by(tensor.name, p)), None)


def _options_for_experts(name: str, options: Options, layers: Sequence[Tensor]) -> Options:
    """transformers reads the layers of a mixture of experts with code that knows fewer formats."""
    is_plain_int8 = name == "int8" and options.group_size == "channel"
    if name in ("mxfp8", "nvfp4") or options.asymmetric or is_plain_int8:
        warnings.warn(
            "transformers 5.27 cannot read a mixture of experts in this scheme, and may load wrong "
            "weights without an error: for it, use symmetric integers in groups, fp8 or mxfp4",
            stacklevel=5,
        )
    if name == "int8" and options.group_size is None:
        return replace(options, group_size=fitting_group_size(layers))
    return options


def _misfits(layers: Sequence[Tensor], group_size: int) -> dict[Tensor, str]:
    """The layers that no usual group size can hold. One that the default could hold is an error."""
    misfits = [layer for layer in layers if layer.shape[1] % group_size]
    default = fitting_group_size(layers)
    for layer in misfits:
        if layer.shape[1] % default == 0:
            raise ValueError(
                f"the group size {group_size} does not divide the {layer.shape[1]} columns of "
                f"{layer.name}: use {default}, or ignore such layers"
            )
    return {m: f"{m.shape[1]} columns do not divide into groups of {group_size}" for m in misfits}


def _model_dtype(config: dict[str, Any], layers: Sequence[Tensor]) -> str:
    """The float type that the model is loaded in, to which a loader would round the scales."""
    named = config.get("dtype") or config.get("torch_dtype")
    return named if named in ("float16", "bfloat16", "float32") else layers[0].dtype
