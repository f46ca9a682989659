"""Writes a GGUF file so that it appears whole or not at all."""

import contextlib
import os
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import BufferedWriter
from pathlib import Path

import gguf
import numpy as np

from nbquant.checkpoint._gguf import tensor_types
from nbquant.checkpoint._gguf.metadata import Metadata, packed_text
from nbquant.checkpoint._gguf.reader import MAGIC, alignment_of, has_magic
from nbquant.checkpoint._tensor import Tensor


@dataclass(frozen=True)
class OutputFile:
    #: Resolved.
    path: Path
    force: bool

    def check(self, inputs: Iterable[Path] = ()) -> None:
        out = self.path
        if not out.exists():
            return
        if any(map(out.samefile, inputs)):
            raise ValueError(f"the output {out} is one of the inputs: choose another name")
        if not (out.is_file() and has_magic(out)):
            raise FileExistsError(
                f"the output {out} exists and is not a GGUF file: choose another name"
            )
        if not self.force:
            raise FileExistsError(f"the output {out} exists: use --force to replace it")

    def write(
        self,
        metadata: Metadata,
        tensors: Sequence[tuple[Tensor, str]],
        contents: Iterable[Iterable[np.ndarray]],
    ) -> None:
        """Each tensor comes with its new type. `contents` has the pieces of each, in order."""
        alignment = alignment_of(metadata)
        with self._staged() as file:
            # The magic comes last, so that what a killed process leaves behind cannot be loaded.
            file.write(bytes(len(MAGIC)))
            file.writelines(_header(metadata, tensors))
            file.write(bytes(-file.tell() % alignment))
            for pieces in contents:
                file.writelines(piece.reshape(-1).view(np.uint8).data for piece in pieces)
                file.write(bytes(-file.tell() % alignment))
            file.seek(0)
            file.write(MAGIC)

    @contextlib.contextmanager
    def _staged(self) -> Iterator[BufferedWriter]:
        out = self.path
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(prefix=".nbquant-", dir=out.parent) as scratch:
                new = Path(scratch, "partial")
                with new.open("wb") as file:
                    yield file
                    if out.exists():
                        # The old file must outlive any chance that the new one is not on the disk.
                        file.flush()
                        os.fsync(file.fileno())
                        shutil.copymode(out, new)
                self.check()  # A file may have arrived meanwhile.
                new.replace(out)
        except OSError as error:
            raise OSError(f"nothing was written to {out}: {error}") from error


def file_size(metadata: Metadata, tensors: Sequence[tuple[Tensor, str]]) -> int:
    header = sum(map(len, _header(metadata, tensors)))
    contents = sum(padded_size(metadata, tensor, type) for tensor, type in tensors)
    return header + -header % alignment_of(metadata) + contents


def padded_size(metadata: Metadata, tensor: Tensor, type: str) -> int:
    size = tensor_types.byte_count(type, tensor.shape)
    return size + -size % alignment_of(metadata)


def _header(metadata: Metadata, tensors: Sequence[tuple[Tensor, str]]) -> Iterator[bytes]:
    """gguf-py's writer would need every value decoded, and refuses an empty array."""
    yield struct.pack("<IQQ", gguf.GGUF_VERSION, len(tensors), len(metadata))
    for key, value in metadata.items():
        yield from (packed_text(key), struct.pack("<I", value.kind), value.data)
    offset = 0
    for tensor, type in tensors:
        axes, number = tensor.shape[::-1], tensor_types.type_id(type)
        yield packed_text(tensor.name)
        yield struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, number, offset)
        offset += padded_size(metadata, tensor, type)
