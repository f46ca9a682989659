"""The type that `llama-quantize` gives each tensor in each of its mixes."""

import math
import re
from collections.abc import Sequence

from nbquant.checkpoint._gguf.metadata import Metadata
from nbquant.checkpoint._gguf.tensor_types import FLOAT_TYPES, fits
from nbquant.checkpoint._tensor import Tensor

EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
HEAD = "output.weight"

_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight")
#: Matrices that stay as they are, by the reason that the summary gives.
_KEPT = {
    "norm": r"_norm\.weight",
    "router of experts": r"ffn_gate_inp\.weight",
    "table of positions or token types": (
        r"^(position_embd|token_types)\.weight$|attn_rel_b\.weight"
        r"|\.position_embd|sam\.pos_embd|\.rel_pos"
    ),
    "convolution": r"ssm_conv1d|shortconv\.conv\.weight|sam\.(neck\.|net_)|\.patch_(embd|merger)",
    "small matrix": (
        r"altup|laurel|per_layer_model_proj"
        r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    ),
}
_FALLBACKS = {
    **{"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"},
    "iq4_xs": "iq4_nl",
}
_LLAMAS = ("llama", "llama-embed")
#: llama.cpp takes a model for one of 70B weights by its number of layers.
_LAYERS_OF_70B = dict.fromkeys((*_LLAMAS, "deci", "qwen2", "olmo"), 80) | {"jais2": 68}


def why_kept(tensor: Tensor) -> str | None:
    """None for a tensor that mixes quantize."""
    if not tensor.is_float:
        return "not a float tensor"
    for reason, pattern in _KEPT.items():
        if re.search(pattern, tensor.name):
            return reason
    if not tensor.name.endswith("weight"):
        return "bias" if tensor.name.endswith("bias") else "not a weight"
    return None if tensor.size and math.prod(tensor.shape[:-1]) > 1 else "vector"


def fitted(type: str, tensor: Tensor) -> str:
    """`type`, or what stands in for it if rows do not divide into its blocks."""
    return next(t for t in (type, _FALLBACKS.get(type, type), "f16") if fits(t, tensor.shape))


def heads_of(tensors: Sequence[Tensor]) -> tuple[str, ...]:
    """The names of what gives the logits: the head, or else the embeddings that are tied to it."""
    return (HEAD,) if any(tensor.name == HEAD for tensor in tensors) else EMBEDDINGS


def layer_of(tensor: Tensor) -> int:
    """-1 outside the layers."""
    match = re.match(r"blk\.([0-9]+)\.", tensor.name)
    return int(match[1]) if match else -1


def in_file_order(tensors: Sequence[Tensor]) -> list[Tensor]:
    return sorted(tensors, key=lambda tensor: (layer_of(tensor), tensor.name))


class Mix:
    """A mix, applied to one model, whose `tensors` are `in_file_order`."""

    def __init__(
        self, name: str, metadata: Metadata, tensors: Sequence[Tensor], has_importance: bool
    ) -> None:
        self._name, self._has_importance = name, has_importance
        self._base = re.sub("_[sml]$", "", name)
        family = metadata.text("general.architecture")
        heads = metadata.integer(f"{family}.attention.head_count")
        shared_heads = metadata.integer(f"{family}.attention.head_count_kv", heads)
        self._layers = metadata.integer(f"{family}.block_count")
        self._experts = metadata.integer(f"{family}.expert_count")
        self._is_falcon = family == "falcon"
        self._is_grouped = heads >= 4 * shared_heads > 0
        is_65b = family in _LLAMAS and heads == shared_heads
        self._is_70b = _LAYERS_OF_70B.get(family) == self._layers and not is_65b
        self._heads = heads_of(tensors)
        # These count among their own kind, since not every layer has exactly one.
        self._value_count = sum(bool(_VALUES.search(tensor.name)) for tensor in tensors)
        names = [tensor.name for tensor in tensors if why_kept(tensor) is None]
        self._values = {name: i for i, name in enumerate(filter(_VALUES.search, names))}
        self._downs = {name: i for i, name in enumerate(n for n in names if "ffn_down" in n)}

    def type_of(self, tensor: Tensor) -> str:
        """Before any fallback."""
        name, base = tensor.name, self._base
        if base in FLOAT_TYPES:
            return base
        if name in self._heads:
            is_wide = base == "q8_0" or self._is_falcon or not fits(base, tensor.shape)
            return "q8_0" if is_wide else "q6_k"
        if self._experts == 8 and (name in self._values or "attn_k.weight" in name):
            return "q8_0"
        if name in self._values:
            type = self._of_values(self._values[name]) or base
            return "q5_k" if self._is_70b and type in ("q3_k", "q4_k") else type
        if name in self._downs:
            return (
                self._of_down(layer_of(tensor) if self._experts > 1 else self._downs[name]) or base
            )
        if "attn_output.weight" in name:
            return self._of_attention_output() or base
        return base

    def _of_values(self, index: int) -> str | None:
        match self._name:
            case "q2_k" | "q2_k_s" if self._is_grouped:
                return "q4_k"
            case "q2_k":
                return "q3_k"
            case "q3_k_m":
                return "q5_k" if index < 2 else "q4_k"
            case "q3_k_l":
                return "q5_k"
            case "q4_k_s" if index < 4:
                return "q5_k"
            case "q4_k_m" | "q5_k_m" if _is_favoured(index, self._value_count):
                return "q6_k"
            case "iq4_nl" | "iq4_xs" if self._is_grouped:
                return "q5_k"
        return None

    def _of_down(self, index: int) -> str | None:
        is_first, is_early = index < self._layers // 16, index < self._layers // 8
        is_favoured, is_falcon = _is_favoured(index, self._layers), self._is_falcon
        match self._name:
            case "q2_k":
                return "q3_k"
            case "q2_k_s" if is_early:
                return "q4_k"
            case "q3_k_m" if is_favoured or not is_falcon:
                return "q5_k" if is_first else "q4_k"
            case "q3_k_l":
                return "q4_k" if is_falcon else "q5_k"
            case "q4_k_s" if is_early and not is_falcon:
                return "q5_k"
            case "q4_k_m" if is_favoured and is_falcon and not is_first:
                return "q5_k"
            case "q4_k_m" | "q5_k_m" if is_favoured:
                return "q6_k"
            case "iq4_nl" | "iq4_xs" if is_early and not self._has_importance:
                return "q5_k"
            case "q4_0" | "q5_0" if is_early and self._has_importance:
                return self._name.replace("_0", "_1")
        return None

    def _of_attention_output(self) -> str | None:
        if self._is_falcon:
            return {"q3_k_l": "q4_k"}.get(self._name)
        if self._experts == 8:
            raised = ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq4_nl", "iq4_xs")
            return "q5_k" if self._name in raised else None
        return {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}.get(self._name)


def _is_favoured(index: int, count: int) -> bool:
    """The first and last eighth, and every third in between."""
    eighth = count // 8
    return not eighth <= index < 7 * count // 8 or (index - eighth) % 3 == 2
