"""Reads tensor files, lazily, and JSON. Every error names the file, and nothing is unpickled."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from nbquant._base.limits import LARGEST_HEADER, JsonLimits, open_regular
from nbquant.checkpoint._numpy_files import read_npy, read_npz
from nbquant.checkpoint._tensor import Tensor, check_name, check_shape

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")

#: A config can name every label of a classifier, and an index names every tensor.
CONFIG_LIMITS = JsonLimits(size=32_000_000, values=1_000_000)
INDEX_LIMITS = JsonLimits(size=100_000_000, values=2_000_000)
#: A matrix takes eight values.
_HEADER_LIMITS = JsonLimits(size=LARGEST_HEADER, values=8_000_000)

_FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_LFS_POINTER = b"version https://git-lfs."


def read_tensors(path: Path, is_ignored: Callable[[str], bool]) -> list[Tensor]:
    """The tensors of a `.safetensors`, `.npy` or `.npz` file. Ignored ones may lack a header."""
    check_readable(path)
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return _read_safetensors(path)
    if suffix in PICKLE_SUFFIXES:
        raise pickle_error(path)
    if suffix not in (".npy", ".npz"):
        raise ValueError(f"{path} is not a .safetensors, .npy or .npz file")
    start = _start_of(path)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return read_npy(path)
    if start.startswith(b"PK"):
        return read_npz(path, is_ignored)
    raise ValueError(f"{path} is not a NumPy file (pickles are never opened)")


def read_json(path: Path, limits: JsonLimits) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    check_readable(path)
    size = path.stat().st_size
    limits.check_size(path, size)
    with path.open(encoding=json_encoding(path)) as file:
        try:
            text = file.read(size).encode()
        except UnicodeError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
    limits.check(path, text)
    try:
        content = json.loads(text.decode())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def json_encoding(path: Path) -> str:
    return json.detect_encoding(_start_of(path))


def check_readable(path: Path) -> None:
    """Refuses a pipe, a device and a Git LFS pointer."""
    if _start_of(path).startswith(_LFS_POINTER):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def pickle_error(path: Path) -> ValueError:
    return ValueError(
        f"{path} is a pickle checkpoint, which can run code and is never opened: "
        "convert it to safetensors"
    )


def _start_of(path: Path) -> bytes:
    with open_regular(path) as file:
        return file.read(64)


def _read_safetensors(path: Path) -> list[Tensor]:
    _HEADER_LIMITS.check(f"the header of {path}", _header_of(path))
    try:
        # Unlike a memory map, `pread` keeps nothing resident, and survives a file that shrinks.
        file = safe_open(path, "numpy", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None

    def read(name: str) -> np.ndarray:
        try:
            return file.get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"cannot read {name} from {path}: {error}") from None
        except MemoryError:
            raise MemoryError(f"{name!r} in {str(path)!r} does not fit in memory") from None

    def describe(name: str) -> Tensor:
        check_name(name, path)
        entry = file.get_slice(name)
        dtype, shape = _FLOATS.get(entry.get_dtype(), entry.get_dtype()), tuple(entry.get_shape())
        check_shape(shape, f"{name} in {path}")
        return Tensor(name, dtype, shape, functools.partial(read, name))

    return [describe(name) for name in file.keys()]  # noqa: SIM118


def _header_of(path: Path) -> bytes:
    """The JSON of a safetensors file. If there is none, says why in a user's terms."""
    start, size = _start_of(path), path.stat().st_size
    length = int.from_bytes(start[:8], "little")
    if length <= min(size - 8, LARGEST_HEADER):
        with path.open("rb") as file:
            file.seek(8)
            return file.read(length)
    if start.startswith((b"PK\3\4", b"\x80")) and start[8:9] != b"{":
        raise pickle_error(path)
    if size >= 8 and length > LARGEST_HEADER:
        raise ValueError(
            f"{path} is not safetensors, or has an oversized header: {length:,} bytes, "
            f"and the limit is {LARGEST_HEADER:,}"
        )
    raise ValueError(f"{path} is truncated: it ends inside its header, after {size} bytes")
