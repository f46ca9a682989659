"""Opens each model that `evaluate` scores as float tensors with the source's kind of names."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbquant.checkpoint._decoding import decoded_tensors
from nbquant.checkpoint._encodings import quantization_settings
from nbquant.checkpoint._files import CONFIG_LIMITS, read_json
from nbquant.checkpoint._floats import float_model
from nbquant.checkpoint._gguf_request import is_gguf_file
from nbquant.checkpoint._source import CONFIG, Model, open_source
from nbquant.checkpoint._tensor import Tensor


@dataclass(frozen=True)
class ScoredModel:
    name: str
    #: Where its config is. For a GGUF file, whose header says the same, the source's.
    folder: Path
    tensors: list[Tensor]
    weight_files: list[Path]
    #: What a runtime quantizes besides the weights.
    not_simulated: tuple[str, ...] = ()
    #: The most tokens for which its runtime computes what transformers does, if there is a limit.
    longest: int | None = None

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.weight_files)


def open_original(source: str | os.PathLike[str], revision: str | None) -> ScoredModel:
    if is_gguf_file(source):
        raise ValueError(
            f"the source must be a folder or a Hugging Face name, not the GGUF file {source}"
        )
    model, folder, config = _open_folder(source, revision)
    try:
        tensors, _ = float_model(model, config, folder / CONFIG)
    except ValueError as error:
        raise ValueError(f"the source, which comes first, must be a float model: {error}") from None
    return ScoredModel(os.fspath(source), folder, tensors, model.weight_files)


def open_quantized(path: str | os.PathLike[str], source: ScoredModel) -> ScoredModel:
    name = os.fspath(path)
    if is_gguf_file(path):
        from nbquant.checkpoint._gguf.conversion.restoring import restored
        from nbquant.checkpoint._gguf.reader import open_gguf

        file = open_gguf(path)
        with compared(name, source):
            tensors, longest = restored(file, source.folder, source.tensors)
        return ScoredModel(name, source.folder, tensors, file.weight_files, longest=longest)
    model, folder, config = _open_folder(path, None)
    with compared(name, source):
        tensors = decoded_tensors(model, config)
    others = _quantized_besides_weights(quantization_settings(config))
    return ScoredModel(name, folder, tensors, model.weight_files, others)


@contextlib.contextmanager
def compared(name: str, source: ScoredModel) -> Iterator[None]:
    """Says which of several models an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name} cannot be compared with {source.name}: {error}") from error


def _open_folder(
    path: str | os.PathLike[str], revision: str | None
) -> tuple[Model, Path, dict[str, Any]]:
    model = open_source(path, revision=revision)
    if model.folder is None or not (model.folder / CONFIG).exists():
        raise ValueError(f"{path} is not a folder with a model's {CONFIG}")
    return model, model.folder, read_json(model.folder / CONFIG, CONFIG_LIMITS)


def _quantized_besides_weights(settings: dict[str, Any]) -> tuple[str, ...]:
    """`settings` are of a model that could be decoded."""
    groups = settings.get("config_groups")
    has_activations = settings.get("quant_method") == "fp8" or any(
        group.get("input_activations") or group.get("output_activations")
        for group in (groups.values() if isinstance(groups, dict) else ())
    )
    has_cache = bool(settings.get("kv_cache_scheme"))
    return ("activations",) * has_activations + ("KV cache",) * has_cache
