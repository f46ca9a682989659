"""Undoes a conversion: shows a GGUF file's tensors with its source's names and orders."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nbquant.checkpoint._gguf.conversion.families import Description, describe
from nbquant.checkpoint._gguf.conversion.model import (
    EMBEDDING,
    is_transposed,
    module_of,
    origins_of,
)
from nbquant.checkpoint._gguf.conversion.settings import CONVERT_FIRST, Settings
from nbquant.checkpoint._gguf.metadata import Metadata, Scalar
from nbquant.checkpoint._gguf.mixes import HEAD
from nbquant.checkpoint._gguf.reader import GgufModel
from nbquant.checkpoint._source import CONFIG
from nbquant.checkpoint._tensor import Tensor

#: What llama.cpp takes for a key that a file lacks. The other keys with defaults are sizes.
_DEFAULTS: dict[str, Scalar] = {
    "rope.freq_base": 10_000.0,
    "rope.scaling.type": "linear",
    "rope.scaling.factor": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scale_linear": 1.0,
    "attention.causal": True,
}
_CONTEXT = "context_length"
_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"


def restored(
    file: GgufModel, folder: Path, sources: Sequence[Tensor]
) -> tuple[list[Tensor], int | None]:
    """Float tensors in place of `sources`, and the reach of a window that llama.cpp lacks.

    Raises `ValueError` unless the file has the tensors and settings that the config calls for.
    """
    config = Settings.read(folder / CONFIG)
    try:
        with warnings.catch_warnings(action="ignore"):
            family = describe(config)
        origins = origins_of(sources, family)
    except ValueError as error:
        why = str(error).removesuffix(CONVERT_FIRST)
        raise ValueError(f"GGUF files are read only for models that convert: {why}") from None
    _check_keys(file.metadata, family)
    stored = {tensor.name: tensor for tensor in file.tensors}
    _check_computed(stored, family)
    names = {name: origin.name for name, origin in origins.items()}
    if family.is_tied:
        # Either may hold the head apart. It can then have a type of its own.
        names[EMBEDDING] = names[EMBEDDING].replace("lm_head", _embedding_module(family))
        names = {name: old for name, old in names.items() if name != HEAD}
        names |= {HEAD: "lm_head.weight"} if HEAD in stored else {}
    if extra := sorted(stored.keys() - names.keys() - family.computed.keys()):
        raise ValueError(f"it has the tensor {extra[0]}, and the source has none like it")
    if missing := [name for name in names if name not in stored]:
        raise ValueError(f"it lacks the tensor {missing[0]}")
    origins.setdefault(HEAD, origins[EMBEDDING])
    tensors = [_restored(stored[n], old, origins[n].shape, family) for n, old in names.items()]
    context = int(family.keys[_CONTEXT])
    return tensors, context if context < config.get("max_position_embeddings", 0) else None


def _embedding_module(family: Description) -> str:
    return "wte" if family.architecture == "gpt2" else "embed_tokens"


def _check_keys(metadata: Metadata, family: Description) -> None:
    if (architecture := metadata.text("general.architecture")) != family.architecture:
        raise ValueError(f"its architecture is {architecture!r}, not {family.architecture!r}")
    prefix = f"{architecture}."
    stated = {
        k.removeprefix(prefix): v.first() for k, v in metadata.items() if k.startswith(prefix)
    }
    if stated.get("rope.scaling.type") == "none":
        stated = {key: value for key, value in stated.items() if "rope.scaling" not in key}
    expected = _DEFAULTS | family.keys | {"block_count": family.layers}
    # A shorter context computes the same, and the tensors' shapes tell the vocabulary.
    for key in expected.keys() & {_CONTEXT, "vocab_size"}:
        del expected[key]
    head_size = int(family.keys["embedding_length"]) // int(family.keys["attention.head_count"])
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    implied = _DEFAULTS | {
        "attention.head_count_kv": stated.get("attention.head_count"),
        **dict.fromkeys(sizes, stated.get(sizes[0], head_size)),
        _ORIGINAL_CONTEXT: stated.get(_CONTEXT),
    }
    for key, wanted in expected.items():
        found = stated.get(key, implied.get(key))
        if isinstance(found, float) and isinstance(wanted, float):
            found = wanted if math.isclose(found, wanted, rel_tol=1e-6) else float(f"{found:.7g}")
        if found != wanted:
            raise ValueError(f"its {prefix}{key} is {found!r}, and the source's is {wanted!r}")


def _check_computed(stored: dict[str, Tensor], family: Description) -> None:
    for name, values in family.computed.items():
        if name not in stored:
            raise ValueError(f"it lacks the tensor {name}")
        if stored[name].shape != values.shape or not np.allclose(stored[name].read(), values, 1e-4):
            raise ValueError(f"its {name} is not what the source's {CONFIG} gives")


def _restored(tensor: Tensor, name: str, shape: tuple[int, ...], family: Description) -> Tensor:
    transposes = is_transposed(tensor.name, family)
    if tensor.shape != (expected := shape[::-1] if transposes else shape):
        raise ValueError(f"its {tensor.name} has the shape {tensor.shape}, not {expected}")

    def read() -> np.ndarray:
        values = tensor.read()
        if reorder := family.reorder.get(module_of(tensor.name)):
            values = values[np.argsort(reorder(np.arange(len(values))))]
        return np.ascontiguousarray(values.T if transposes else values, np.float32)

    return Tensor(name, "float32", shape, read)
