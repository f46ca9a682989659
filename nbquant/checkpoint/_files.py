"""Reads tensor files, lazily, and JSON. Every error names the file, and nothing is unpickled."""

import contextlib
import functools
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")

_FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_LFS_POINTER = b"version https://git-lfs."
_NUMPY_MAGIC = (b"\x93NUMPY", b"PK")
#: The limit of the safetensors library.
_LARGEST_HEADER = 100_000_000


@dataclass(frozen=True)
class Tensor:
    name: str
    #: NumPy's name for floats of 16 bits or more; otherwise whatever the file calls it.
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS.values()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """One row for each output channel. A vector is a single row."""
        if len(self.shape) < 2:
            return 1, self.size
        return self.shape[0], math.prod(self.shape[1:])


def matches(name: str, pattern: str) -> bool:
    """Whether a glob covers whole parts of a dotted name, or `re:REGEX` matches from its start."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return any(re.match(pattern[3:], text) for text in (name, name.removesuffix(".weight")))
    except re.error as error:
        raise ValueError(f"the pattern {pattern!r} is not a valid regex: {error}") from None


def read_tensors(path: Path) -> list[Tensor]:
    """The tensors of a `.safetensors`, `.npy` or `.npz` file."""
    refuse_lfs_pointer(path)
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return _read_safetensors(path)
    if suffix in (".npy", ".npz"):
        return _read_numpy(path)
    if suffix in PICKLE_SUFFIXES:
        raise pickle_error(path)
    raise ValueError(f"{path} is not a .safetensors, .npy or .npz file")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    refuse_lfs_pointer(path)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def refuse_lfs_pointer(path: Path) -> None:
    if _start_of(path).startswith(_LFS_POINTER):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def pickle_error(path: Path) -> ValueError:
    return ValueError(
        f"{path} is a pickle checkpoint, which can run code and is never opened: "
        "convert it to safetensors"
    )


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _read_safetensors(path: Path) -> list[Tensor]:
    try:
        # Unlike a memory map, `pread` keeps nothing resident, and survives a file that shrinks.
        file = safe_open(path, "numpy", backend="pread")
    except SafetensorError as error:
        raise _diagnosis(path, error) from None

    def read(name: str) -> np.ndarray:
        try:
            return file.get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"cannot read {name} from {path}: {error}") from None

    def describe(name: str) -> Tensor:
        entry = file.get_slice(name)
        dtype = _FLOATS.get(entry.get_dtype(), entry.get_dtype())
        return Tensor(name, dtype, tuple(entry.get_shape()), functools.partial(read, name))

    return [describe(name) for name in file.keys()]  # noqa: SIM118


def _diagnosis(path: Path, error: SafetensorError) -> ValueError:
    """Says in a user's terms why the library refused a file."""
    start, size = _start_of(path), path.stat().st_size
    header_size = int.from_bytes(start[:8], "little")
    if start.startswith((b"PK\3\4", b"\x80")) and start[8:9] != b"{":
        return pickle_error(path)
    if size >= 8 and header_size > _LARGEST_HEADER:
        return ValueError(f"{path} is not safetensors, or has an oversized header: {header_size} B")
    if size < 8 + header_size:
        return ValueError(f"{path} is truncated: it ends inside its header, after {size} bytes")
    return ValueError(f"{path} is truncated or damaged: {error}")


def _read_numpy(path: Path) -> list[Tensor]:
    if not _start_of(path).startswith(_NUMPY_MAGIC):
        raise ValueError(f"{path} is not a NumPy file (pickles are never opened)")
    with _reading_numpy(path):
        content = np.load(path, mmap_mode="r", allow_pickle=False)
    arrays = {path.stem: content} if isinstance(content, np.ndarray) else content

    def read(name: str) -> np.ndarray:
        with _reading_numpy(f"{name} in {path}"):
            array = np.asarray(arrays[name])
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def describe(name: str) -> Tensor:
        array = read(name)
        return Tensor(name, array.dtype.name, array.shape, functools.partial(read, name))

    return [describe(name) for name in arrays]


@contextlib.contextmanager
def _reading_numpy(what: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{what} is truncated, damaged or pickled: {error}") from None
