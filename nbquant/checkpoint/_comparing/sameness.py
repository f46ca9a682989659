"""Refuses a checkpoint that computes with another config, or other tensors, than its source."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from nbquant.checkpoint._encodings import QUANTIZATION_KEYS
from nbquant.checkpoint._running.blockwise import Blockwise
from nbquant.checkpoint._running.errors import as_refusal, quietly

#: Settings for loading, training or generating. Whether a head is tied shows in the tensors.
_WITHOUT_EFFECT = re.compile(
    rf"_.*|{'|'.join(QUANTIZATION_KEYS)}|(torch_)?dtype|transformers.*|architectures|auto_map"
    r"|use_cache|tie_word_embeddings|(bos|eos|pad)_token_id|output_\w+s|return_dict|id2label"
    r"|label2id|initializer_range|.*(dropout|pdrop).*|router_aux_loss_coef|task_specific_params"
)
#: Tools leave their own keys in a config. These are read even if its class does not have them.
_READ_IF_PRESENT = ("attention_chunk_size", "is_causal", "layer_types", "sliding_window")


def check_same_config(folder: Path, source: Path) -> None:
    for key, found, wanted in _differences(_settings(folder), _settings(source)):
        raise ValueError(f"its config has the {key} {found!r}, and the source's has {wanted!r}")


def check_same_tensors(model: Blockwise, source: Blockwise) -> None:
    """Each has all that the config calls for, but its own runtime might use more than that."""
    usual = {_ending(tensor.name) for tensor in source.unused}
    for tensor in model.unused:
        if _ending(tensor.name) not in usual and not tensor.name.endswith(".inv_freq"):
            raise ValueError(f"it has the tensor {tensor.name}, and the source has none like it")


def _settings(folder: Path) -> dict[str, Any]:
    """With defaults and in today's spelling, whichever version of transformers saved them."""
    with as_refusal("its config cannot be loaded"), quietly():
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()


def _differences(found: dict[Any, Any], wanted: dict[Any, Any]) -> Iterator[tuple[str, Any, Any]]:
    is_config = "model_type" in wanted
    for key in dict.fromkeys(["model_type", *wanted, *found]):
        is_in_both = key in found and key in wanted
        is_read = is_in_both or key in _READ_IF_PRESENT
        if is_config and (_WITHOUT_EFFECT.fullmatch(str(key)) or not is_read):
            continue
        # The old spelling of `rope_type`, which stays beside it.
        if key == "type" and not is_in_both:
            continue
        ours, theirs = found.get(key), wanted.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from ((f"{key}.{inner}", a, b) for inner, a, b in _differences(ours, theirs))
        elif ours != theirs:
            yield key, ours, theirs


def _ending(name: str) -> tuple[str, ...]:
    """Tools that save a model may move its parts."""
    return tuple(name.split(".")[-2:])
