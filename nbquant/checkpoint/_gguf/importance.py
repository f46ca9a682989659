"""The importance files that `llama-imatrix` writes, as GGUF or in its older format."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nbquant._base.limits import open_regular
from nbquant.checkpoint._gguf.cursor import Cursor
from nbquant.checkpoint._gguf.metadata import Scalar, as_text
from nbquant.checkpoint._gguf.reader import existing_file, has_magic, open_gguf
from nbquant.checkpoint._tensor import Tensor


@dataclass(frozen=True)
class Importance:
    path: Path
    #: By tensor: the mean square of each column's input, one expert after another.
    entries: dict[str, np.ndarray]
    dataset: str
    chunks: int

    @classmethod
    def read(cls, source: str | os.PathLike[str]) -> "Importance":
        path = existing_file(source)
        with np.errstate(all="ignore"):
            importance = _read_gguf(path) if has_magic(path) else _read_legacy(path)
        if not importance.entries:
            raise ValueError(f"the importance file {path} has no entries")
        for name, values in importance.entries.items():
            if not (np.isfinite(values) & (values >= 0)).all():
                raise ValueError(f"the importance of {name} in {path} is negative or not finite")
        return importance

    @property
    def metadata(self) -> dict[str, Scalar]:
        """What the quantized model records. A folder's name would tell of the user's machine."""
        facts: dict[str, Scalar] = {
            "file": self.path.name,
            "dataset": self.dataset,
            "entries_count": len(self.entries),
            "chunks_count": self.chunks % 2**32,
        }
        return {f"quantize.imatrix.{key}": value for key, value in facts.items() if value}

    def check_made_for(self, tensors: Sequence[Tensor], quantized: Sequence[Tensor]) -> None:
        by_name = {tensor.name: tensor for tensor in tensors}
        problem = f"the importance file {self.path} is of another model"
        for name, values in self.entries.items():
            if name not in by_name:
                raise ValueError(f"{problem}: it has {name}, which this one lacks")
            shape = by_name[name].shape
            if values.size != (needed := int(np.prod(shape[:-2] + shape[-1:]))):
                raise ValueError(f"{problem}: it has {values.size} values for {name}, not {needed}")
        layers = [tensor.name for tensor in quantized if tensor.name.startswith("blk.")]
        if missing := [name for name in layers if name not in self.entries]:
            warnings.warn(
                f"{self.path} has no importance for {len(missing)} of {len(layers)} layers, "
                f"such as {missing[0]}, so theirs is guessed from the weights",
                stacklevel=2,
            )


def _read_gguf(path: Path) -> Importance:
    file = open_gguf(path)
    if "imatrix.chunk_count" not in file.metadata:
        raise ValueError(f"{path} is not an importance file: make one with llama-imatrix")
    tensors, entries = {tensor.name: tensor for tensor in file.tensors}, {}
    for name in dict.fromkeys(name.rpartition(".")[0] for name in tensors):
        sums, counts = tensors.get(f"{name}.in_sum2"), tensors.get(f"{name}.counts")
        if sums is None and counts is None:
            continue
        if not (sums and counts and counts.size and sums.size % counts.size == 0):
            raise ValueError(f"{path} is damaged: the sums and counts of {name} do not match")
        tokens = counts.read().reshape(-1, 1)
        means = sums.read().reshape(counts.size, -1) / tokens
        # An expert that no token reached has no preference.
        entries[name] = np.where(tokens == 0, 1, means).ravel()
    dataset = file.metadata.text("imatrix.datasets")
    return Importance(path, entries, dataset, file.metadata.integer("imatrix.chunk_count"))


def _read_legacy(path: Path) -> Importance:
    entries, dataset, chunks = {}, "", 0
    with open_regular(path) as file:
        cursor = Cursor(file, path)
        try:
            for _ in range(cursor.count(4, 12)):
                name, calls = as_text(cursor.take(cursor.integer(4))), cursor.integer(4)
                sums = np.frombuffer(cursor.take(4 * cursor.integer(4)), "<f4")
                entries[name] = sums / np.float32(calls or 1)
            if cursor.position < cursor.size:
                chunks, dataset = cursor.integer(4), as_text(cursor.take(cursor.integer(4)))
        except ValueError:
            raise ValueError(f"{path} is not an importance file, or is truncated") from None
    return Importance(path, entries, dataset, chunks)
