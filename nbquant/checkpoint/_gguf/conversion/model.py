"""Renames and reorders a model's tensors, and checks each against its config."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from nbquant.checkpoint._floats import float_model
from nbquant.checkpoint._gguf.conversion.families import Description, Shapes, describe, family_of
from nbquant.checkpoint._gguf.conversion.settings import Settings, cannot_convert
from nbquant.checkpoint._gguf.conversion.tokenizer import tokenizer_keys
from nbquant.checkpoint._gguf.metadata import Metadata, Value
from nbquant.checkpoint._gguf.mixes import HEAD
from nbquant.checkpoint._gguf.reader import GgufModel
from nbquant.checkpoint._source import CONFIG, open_source
from nbquant.checkpoint._tensor import Tensor

#: Older checkpoints hold what is computed from the config.
_BUFFERS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.(masked_)?bias)$")
#: llama.cpp changes the tokenizer of a model whose name has one of these, or fails to load it.
_TELLING_NAMES = re.compile(r"(?<=phi)-?(?=3)|(?<=modern)-(?=bert)", re.IGNORECASE)
_EMBEDDING = "token_embd.weight"
_LAYER = re.compile(r"^blk\.[0-9]+\.")


def converted(source: str | os.PathLike[str], revision: str | None) -> GgufModel:
    """No weight is read."""
    model = open_source(
        source, revision=revision, check_config=lambda path: family_of(Settings.read(path))
    )
    if model.folder is None or not (model.folder / CONFIG).exists():
        raise ValueError(f"{source} is not a .gguf file, or a folder with a {CONFIG}")
    config = Settings.read(model.folder / CONFIG)
    family = describe(config)
    if (adapter := model.folder / "adapter_config.json").exists():
        # transformers would apply it. No error, since merged models often keep this file.
        warnings.warn(f"the adapter of {adapter} is ignored, unless it was merged", stacklevel=2)
    floats, _ = float_model(model, dict(config.values), config.path)
    tensors = _tensors([t for t in floats if not _BUFFERS.search(t.name)], family)
    name = Path(os.path.abspath(model.folder if os.path.isfile(source) else source)).name
    keys = {
        "general.architecture": family.architecture,
        "general.type": "model",
        "general.name": _TELLING_NAMES.sub(" ", name),
        f"{family.architecture}.block_count": family.layers,
        **{f"{family.architecture}.{key}": value for key, value in family.keys.items()},
        **tokenizer_keys(model.folder, config, family.outer["token_embd"][0]),
    }
    metadata = Metadata({key: Value.of(value) for key, value in keys.items()})
    return GgufModel(metadata, tensors, model.weight_files)


def _tensors(sources: Sequence[Tensor], family: Description) -> list[Tensor]:
    if family.layers > len(sources):
        raise ValueError(f"{CONFIG} names {family.layers} layers, more than the model has tensors")
    shapes = dict(_expected_shapes(family))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.architecture.upper()], family.layers)
    tensors: dict[str, Tensor] = {}
    for source in sources:
        # A model without its head is saved without the prefix.
        found = (names.get_name(p + source.name, (".weight", ".bias")) for p in ("", "model."))
        name = next(filter(None, found), "")
        if name not in shapes or name in tensors or not source.is_float:
            raise cannot_convert(f"{family.architecture} has no place for the tensor {source.name}")
        tensors[name] = _converted(source, name, shapes[name], family)
    if family.is_tied and HEAD in tensors and _EMBEDDING not in tensors:
        # Of two tied tensors, safetensors' own `save_model` keeps the head.
        tensors[_EMBEDDING] = replace(tensors.pop(HEAD), name=_EMBEDDING)
    for name in shapes:
        if name not in tensors and not (name == HEAD and family.is_tied):
            raise ValueError(f"the model has no tensor for {name}, which its {CONFIG} calls for")
    computed = [Tensor(name, "float32", x.shape, x.copy) for name, x in family.computed.items()]
    return [*tensors.values(), *computed]


def _expected_shapes(family: Description) -> Iterator[tuple[str, tuple[int, ...]]]:
    groups: dict[str, Shapes] = {f"blk.{layer}.": family.inner for layer in range(family.layers)}
    groups[""] = family.outer | {"output": family.outer["token_embd"]}
    for prefix, modules in groups.items():
        for module, shape in modules.items():
            yield f"{prefix}{module}.weight", shape
            if module in family.biased:
                yield f"{prefix}{module}.bias", shape[:1]


def _converted(source: Tensor, name: str, shape: tuple[int, ...], family: Description) -> Tensor:
    module = _LAYER.sub("", name).rpartition(".")[0]
    is_transposed = family.is_transposed and module in family.inner
    if source.shape != (expected := shape[::-1] if is_transposed else shape):
        raise ValueError(
            f"{source.name} has the shape {source.shape}, but {CONFIG} says {expected}"
        )
    # llama.cpp adds and multiplies these element by element, which it does only in float32.
    is_float32 = len(shape) == 1 or module == "position_embd" or source.dtype == "float64"
    dtype = "float32" if is_float32 else source.dtype

    def read() -> np.ndarray:
        values = source.read().T if is_transposed else source.read()
        if module in family.reorder:
            values = family.reorder[module](values)
        return np.ascontiguousarray(values, dtype)

    return Tensor(name, dtype, shape, read)
