"""Rotary position embeddings: their keys, and the order of rows that llama.cpp rotates."""

import numpy as np

from nbquant.checkpoint._gguf.conversion.settings import Settings, cannot_convert
from nbquant.checkpoint._gguf.metadata import Scalar

_WHOLE_HEADS = {"partial_rotary_factor": (1,)}
_USUAL_YARN = {
    **{"beta_fast": (32,), "beta_slow": (1,), "truncate": (True,)},
    **{"attention_factor": (), "mscale": (), "mscale_all_dim": ()},
}
_ORIGINAL = "original_max_position_embeddings"


def describe(config: Settings, head_size: int) -> tuple[dict[str, Scalar], np.ndarray | None]:
    """The keys, and for Llama 3's scaling what each frequency is divided by."""
    rope = config.part("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if config.get("rope_parameters", rope.values) != rope.values:
        raise ValueError(f"{config.path} has both rope_scaling and rope_parameters: merge them")
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise cannot_convert(f"{config.path} has RoPE settings for each kind of layer")
    config.require(_WHOLE_HEADS)
    rope.require(_WHOLE_HEADS)
    base = rope.real("rope_theta", config.real("rope_theta", 10_000))
    keys: dict[str, Scalar] = {"rope.freq_base": base, "rope.dimension_count": head_size}
    context = config.count("max_position_embeddings")
    original = config.count(_ORIGINAL, rope.count(_ORIGINAL, context))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        return keys, _llama3_divisors(rope, base, head_size, original)
    if kind not in ("default", "linear", "yarn"):
        raise cannot_convert(f"{config.path} has the unsupported RoPE scaling {kind!r}")
    if kind != "default":
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.real("factor")}
    if kind == "yarn":
        rope.require(_USUAL_YARN)
        keys["rope.scaling.original_context_length"] = original
    return keys, None


def interleaved(rows: np.ndarray, head_size: int) -> np.ndarray:
    """transformers pairs a row with the one half a head later, and llama.cpp with its neighbour."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _llama3_divisors(rope: Settings, base: float, head_size: int, context: int) -> np.ndarray:
    low, high = rope.real("low_freq_factor"), rope.real("high_freq_factor")
    turns = context / (2 * np.pi * base ** (np.arange(0, head_size, 2) / head_size))
    unscaled = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return (1 / (unscaled + (1 - unscaled) / rope.real("factor"))).astype(np.float32)
