"""A safetensors file with a versioned JSON manifest, written atomically and read with checksums."""

import contextlib
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from nbquant._base.dtypes import BOOL, COMPUTE_DTYPE, INTEGERS, UINT8
from nbquant._base.limits import LARGEST_HEADER, JsonLimits, open_regular

#: The newest format version. A file has the oldest that can hold its values.
VERSION = 5

#: For the header and for the manifest within it. The densest header that `save` can write, which
#: is one of arrays with 64 axes, has 27 million values.
_LIMITS = JsonLimits(size=LARGEST_HEADER, values=30_000_000)
#: NumPy's parser of dtypes has no limit, and a name that `save` writes has under 32 characters.
_DTYPE_NAME = re.compile(r"[<>|]?\w{1,32}(\[\w{1,16}\])?")
_VERSION_TEXT = re.compile(r"[1-9][0-9]{0,8}")

#: What safetensors can hand back to NumPy. Any other dtype is stored as its bytes.
_PLAIN_DTYPES = frozenset({BOOL, *INTEGERS, *COMPUTE_DTYPE, np.dtype(np.complex64)})


class Writer:
    """Collects arrays, for a manifest that refers to them."""

    def __init__(self) -> None:
        self._tensors: dict[str, np.ndarray] = {}
        self._version = 1

    def require(self, version: int) -> None:
        """Makes the readers of earlier format versions refuse the file."""
        self._version = max(self._version, version)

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
        _LIMITS.check("the manifest of these values", text.encode())
        metadata = {
            "nbquant_version": str(self._version),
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
        self._keys_read: set[str] = set()

    def manifest(self) -> Any:
        metadata = self._file.metadata()
        text = metadata["nbquant_manifest"]
        if str(zlib.crc32(text.encode())) != metadata["nbquant_crc32"]:
            raise ValueError("the manifest does not match its checksum")
        _LIMITS.check("the manifest", text.encode())
        return json.loads(text)

    def array(self, reference: dict[str, Any]) -> np.ndarray:
        key, dtype_name = reference["tensor"], reference["dtype"]
        # Otherwise a short manifest could ask for any number of copies of one large tensor.
        if key in self._keys_read:
            raise ValueError(f"the manifest refers to tensor {key!r} twice")
        self._keys_read.add(key)
        if not _DTYPE_NAME.fullmatch(dtype_name):
            raise ValueError(f"tensor {key!r} has the unknown dtype {dtype_name!r}")
        tensor, dtype = self._file.get_tensor(key), np.dtype(dtype_name)
        stored = dtype if dtype in _PLAIN_DTYPES else UINT8
        if tensor.dtype != stored or _checksum(tensor) != reference["crc32"]:
            raise ValueError(f"tensor {key!r} does not match its checksum")
        array = tensor.view(dtype)
        return array if dtype.itemsize == stored.itemsize else array.squeeze(-1)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Reader]:
    """Whatever goes wrong with the content, in the caller's block too, is reported as damage."""
    with open_regular(path) as stream, _reporting_damage(path):
        length = int.from_bytes(stream.read(8), "little")
        _LIMITS.check_size("the header", length)
        _LIMITS.check("the header", stream.read(length))
        file = safe_open(path, "numpy", backend="pread")
    with file:
        version = (file.metadata() or {}).get("nbquant_version")
        if version is None:
            raise ValueError(f"{path} was not written by nbquant.save: read it with safetensors")
        if _VERSION_TEXT.fullmatch(version) and int(version) > VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this nbquant reads up to {VERSION}: "
                "upgrade nbquant"
            )
        with _reporting_damage(path):
            if not _VERSION_TEXT.fullmatch(version):
                raise ValueError(f"its format version is {version!r}")
            yield Reader(file)


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        SafetensorError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged, or is not an nbquant file: {cause}") from error


def _checksum(tensor: np.ndarray) -> int:
    return zlib.crc32(tensor.reshape(-1).view(UINT8).data)
