"""Lists `.npy` and `.npz` files from their headers alone. Only floats are ever read."""

import contextlib
import functools
import io
import math
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NoReturn

import numpy as np

from nbquant.checkpoint._tensor import FLOATS, Tensor, check_name, check_shape

#: NumPy's own limit, which it applies only after it has read the header.
_LARGEST_HEADER = 10_000
#: Enough for 200,000 entries with short names.
_LARGEST_DIRECTORY = 16_000_000
#: Dense weights inflate to less than twice their size, 99% zeros to 56 times, and zeros to 1,000.
_MOST_INFLATION = 100
_ALWAYS_INFLATED = 256 * 2**20
_ENCRYPTED_FLAGS = 0x41


def read_npy(path: Path) -> list[Tensor]:
    read = functools.partial(np.load, path, mmap_mode="r", allow_pickle=False)
    with path.open("rb") as file:
        return [_describe(path.stem, str(path), file, path.stat().st_size, read)]


def read_npz(path: Path, is_ignored: Callable[[str], bool]) -> list[Tensor]:
    """An ignored entry is listed by its name alone, and never opened."""
    file = _ArchiveFile(io.FileIO(path))
    with contextlib.ExitStack() as on_failure, _reporting_damage(str(path)):
        on_failure.enter_context(file)
        archive = zipfile.ZipFile(file)
        on_failure.pop_all()
    weakref.finalize(archive, file.close)

    tensors, inflated = [], 0
    limit = max(_ALWAYS_INFLATED, _MOST_INFLATION * path.stat().st_size)
    for entry in archive.infolist():
        name = entry.filename.removesuffix(".npy")
        check_name(name, path)
        what = f"{name} in {path}"
        if is_ignored(name):
            tensors.append(_unread(name, "ignored"))
            continue
        tensor = _describe_entry(archive, entry, name, what)
        inflated += entry.file_size if tensor.is_float else 0
        if inflated > limit:
            raise ValueError(
                f"{what} makes the file inflate to {inflated:,} bytes, and its limit is {limit:,}: "
                "ignore that tensor, or save the file without compression"
            )
        tensors.append(tensor)
    return tensors


class _ArchiveFile(io.BufferedReader):
    """`zipfile` reads its directory in one call, however long the file says that it is."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > _LARGEST_DIRECTORY:
            raise zipfile.LargeZipFile(
                f"has a directory of {size:,} bytes, and the limit is {_LARGEST_DIRECTORY:,}"
            )
        return super().read(size)


def _describe_entry(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, name: str, what: str
) -> Tensor:
    if entry.flag_bits & _ENCRYPTED_FLAGS:
        raise ValueError(f"{what} is encrypted: save it again without a password")
    # `zipfile` lacks Deflate64, and puts no bound on one read of bzip2 or LZMA.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(
            f"{what} is compressed with zip method {entry.compress_type}, and only Deflate is "
            "read: save it with np.savez or np.savez_compressed"
        )

    def read() -> np.ndarray:
        with archive.open(entry) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    with _reporting_damage(what):
        file = archive.open(entry)
    with file:
        return _describe(name, what, file, entry.file_size, read)


def _describe(
    name: str, what: str, file: IO[bytes], size: int, read: Callable[[], np.ndarray]
) -> Tensor:
    """`file` has `size` bytes, and only its start is read."""
    with _reporting_damage(what):
        start = file.read(np.lib.format.MAGIC_LEN + 4 + _LARGEST_HEADER)
    if not start.startswith(np.lib.format.MAGIC_PREFIX):
        return _unread(name, "not an array")
    shape, dtype, offset = _parse_header(start, what)
    check_shape(shape, what)
    if dtype.name not in FLOATS:
        return _unread(name, "pickled objects" if dtype.hasobject else dtype.name, shape)
    if size < (needed := offset + math.prod(shape) * dtype.itemsize):
        raise ValueError(f"{what} is truncated: it has {size:,} of {needed:,} bytes")

    def read_native() -> np.ndarray:
        with _reporting_damage(what):
            return np.asarray(read(), dtype.newbyteorder("="))

    return Tensor(name, dtype.name, shape, read_native)


def _parse_header(start: bytes, what: str) -> tuple[tuple[int, ...], np.dtype, int]:
    """The shape, the dtype, and where the values begin."""
    file = io.BytesIO(start)
    with _reporting_damage(what):
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    length = int.from_bytes(start[file.tell() :][: 2 if is_version_1 else 4], "little")
    if length > _LARGEST_HEADER:
        raise ValueError(
            f"{what} has a header of {length:,} bytes, and the limit is {_LARGEST_HEADER:,}"
        )
    # Version 3 differs from version 2 only in the encoding of a record's field names.
    parse = np.lib.format.read_array_header_1_0
    if not is_version_1:
        parse = np.lib.format.read_array_header_2_0
    try:
        shape, _, dtype = parse(file)
    except Exception:  # The header is a Python literal, whose parser fails in many ways.
        raise ValueError(f"{what} is truncated or damaged: its header cannot be read") from None
    return shape, dtype, file.tell()


def _unread(name: str, content: str, shape: tuple[int, ...] = ()) -> Tensor:
    def refuse() -> NoReturn:
        raise ValueError(f"{name} ({content}) cannot be read: a NumPy file gives only its floats")

    return Tensor(name, content, shape, refuse)


@contextlib.contextmanager
def _reporting_damage(what: str) -> Iterator[None]:
    try:
        yield
    except zipfile.LargeZipFile as error:
        raise ValueError(f"{what} {error}") from None
    except (
        ValueError,
        OSError,
        EOFError,
        OverflowError,
        NotImplementedError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(f"{what} is truncated or damaged: {error}") from None
