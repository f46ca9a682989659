"""Renames and reorders a model's tensors, and checks each against its config."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
EMBEDDING = "token_embd.weight"
_LAYER = re.compile(r"^blk\.[0-9]+\.")


@dataclass(frozen=True)
class ConvertedModel(GgufModel):
    #: The source's tensor for each, by its name in GGUF. One that is computed has none.
    origins: dict[str, Tensor]
    folder: Path


def converted(source: str | os.PathLike[str], revision: str | None) -> ConvertedModel:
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
    origins = origins_of(floats, family)
    tensors = [_converted(origin, name, family) for name, origin in origins.items()]
    tensors += [Tensor(name, "float32", x.shape, x.copy) for name, x in family.computed.items()]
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
    return ConvertedModel(metadata, tensors, model.weight_files, origins, model.folder)


def origins_of(floats: Sequence[Tensor], family: Description) -> dict[str, Tensor]:
    """The source's tensors by their names in GGUF, once they are known to fit its config."""
    sources = [tensor for tensor in floats if not _BUFFERS.search(tensor.name)]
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
        expected = shapes[name][::-1] if is_transposed(name, family) else shapes[name]
        if source.shape != expected:
            raise ValueError(
                f"{source.name} has the shape {source.shape}, but {CONFIG} says {expected}"
            )
        tensors[name] = source
    if family.is_tied and HEAD in tensors and EMBEDDING not in tensors:
        # Of two tied tensors, safetensors' own `save_model` keeps the head.
        tensors[EMBEDDING] = tensors.pop(HEAD)
    for name in shapes:
        if name not in tensors and not (name == HEAD and family.is_tied):
            raise ValueError(f"the model has no tensor for {name}, which its {CONFIG} calls for")
    return tensors


def module_of(name: str) -> str:
    """As a `Description` calls it."""
    return _LAYER.sub("", name).rpartition(".")[0]


def is_transposed(name: str, family: Description) -> bool:
    return family.is_transposed and module_of(name) in family.inner


def _expected_shapes(family: Description) -> Iterator[tuple[str, tuple[int, ...]]]:
    groups: dict[str, Shapes] = {f"blk.{layer}.": family.inner for layer in range(family.layers)}
    groups[""] = family.outer | {"output": family.outer["token_embd"]}
    for prefix, modules in groups.items():
        for module, shape in modules.items():
            yield f"{prefix}{module}.weight", shape
            if module in family.biased:
                yield f"{prefix}{module}.bias", shape[:1]


def _converted(source: Tensor, name: str, family: Description) -> Tensor:
    module, transposes = module_of(name), is_transposed(name, family)
    shape = source.shape[::-1] if transposes else source.shape
    # llama.cpp adds and multiplies these element by element, which it does only in float32.
    is_float32 = len(shape) == 1 or module == "position_embd" or source.dtype == "float64"
    dtype = "float32" if is_float32 else source.dtype

    def read() -> np.ndarray:
        values = source.read().T if transposes else source.read()
        if module in family.reorder:
            values = family.reorder[module](values)
        return np.ascontiguousarray(values, dtype)

    return Tensor(name, dtype, shape, read)
