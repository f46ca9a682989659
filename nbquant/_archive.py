"""A safetensors file with a versioned JSON manifest, written atomically and read with checksums."""

import contextlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from nbquant._dtypes import BOOL, COMPUTE_DTYPE, INTEGERS, UINT8

VERSION = 1

#: What safetensors can hand back to NumPy. Any other dtype is stored as its bytes.
_PLAIN_DTYPES = frozenset({BOOL, *INTEGERS, *COMPUTE_DTYPE, np.dtype(np.complex64)})


class Writer:
    """Collects arrays, for a manifest that refers to them."""

    def __init__(self) -> None:
        self._tensors: dict[str, np.ndarray] = {}

    def add(self, key: str, array: np.ndarray) -> dict[str, Any]:
        """Returns what `Reader.array` needs to read `array` back."""
        if array.dtype.hasobject or array.dtype.names is not None or not array.dtype.itemsize:
            raise TypeError(f"{key!r} must be an array of numbers, not of {array.dtype}")
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        tensor = np.asarray(array, dtype, order="C")
        if dtype not in _PLAIN_DTYPES:
            tensor = (tensor if dtype.itemsize == 1 else tensor[..., None]).view(UINT8)
        while key in self._tensors or key == "__metadata__":
            key += "_"
        self._tensors[key] = tensor
        return {"tensor": key, "dtype": str(dtype), "crc32": _checksum(tensor)}

    def write(self, path: Path, manifest: Any) -> None:
        text = json.dumps(manifest)
        metadata = {
            "nbquant_version": str(VERSION),
            "nbquant_manifest": text,
            "nbquant_crc32": str(zlib.crc32(text.encode())),
        }
        with _replacing(path) as partial:
            write_tensors(partial, self._tensors, metadata, label=str(path))


def write_tensors(
    path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str], label: str
) -> None:
    """Writes a safetensors file with the usual permissions, or raises `OSError` about `label`."""
    # safetensors renames its own temporary file to `path`, and only the owner may read that one.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"could not write {label}: {error}") from None
    path.chmod(mode)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A temporary file that takes the place of `path` once it is complete and on the disk."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"path must be a regular file, not a folder, pipe or device: {path}")
    partial = target.with_name(f".nbquant-{uuid.uuid4().hex}.partial")
    try:
        partial.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


class Reader:
    def __init__(self, file: Any) -> None:
        self._file = file

    def manifest(self) -> Any:
        metadata = self._file.metadata()
        text = metadata["nbquant_manifest"]
        if str(zlib.crc32(text.encode())) != metadata["nbquant_crc32"]:
            raise ValueError("the manifest does not match its checksum")
        return json.loads(text)

    def array(self, reference: dict[str, Any]) -> np.ndarray:
        tensor, dtype = self._file.get_tensor(reference["tensor"]), np.dtype(reference["dtype"])
        stored = dtype if dtype in _PLAIN_DTYPES else UINT8
        if tensor.dtype != stored or _checksum(tensor) != reference["crc32"]:
            raise ValueError(f"tensor {reference['tensor']!r} does not match its checksum")
        array = tensor.view(dtype)
        return array if dtype.itemsize == stored.itemsize else array.squeeze(-1)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Reader]:
    """Whatever goes wrong with the content, in the caller's block too, is reported as damage."""
    # For the usual OSError, which safetensors does not raise for a folder or an unreadable file.
    path.open("rb").close()
    with _reporting_damage(path):
        file = safe_open(path, "numpy", backend="pread")
    with file:
        version = (file.metadata() or {}).get("nbquant_version")
        if version is None:
            raise ValueError(f"{path} was not written by nbquant.save: read it with safetensors")
        if version.isdecimal() and int(version) > VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this nbquant reads up to {VERSION}: "
                "upgrade nbquant"
            )
        with _reporting_damage(path):
            if not version.isdecimal() or not int(version):
                raise ValueError(f"its format version is {version!r}")
            yield Reader(file)


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged, or is not an nbquant file: {cause}") from error


def _checksum(tensor: np.ndarray) -> int:
    return zlib.crc32(tensor.reshape(-1).view(UINT8).data)
