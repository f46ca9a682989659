"""Opens a GGUF file, or all parts of a split one. Headers are checked, and no weights are read.

gguf-py's reader makes arrays of every token, which takes seconds, and it checks no offsets.
"""

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGUFValueType as Kind

import nbquant as nq
from nbquant._base.limits import LARGEST_HEADER, open_regular
from nbquant.checkpoint._files import check_readable
from nbquant.checkpoint._gguf import tensor_types
from nbquant.checkpoint._gguf.cursor import Cursor
from nbquant.checkpoint._gguf.metadata import NUMBERS, Metadata, Value, as_text
from nbquant.checkpoint._tensor import Tensor, check_name, check_shape

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MOST_AXES = 4
_MOST_ENTRIES = 1_000_000
_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")


@dataclass(frozen=True)
class GgufModel:
    metadata: Metadata
    #: A quantized one has ggml's name as its `dtype`, and is read as float32.
    tensors: list[Tensor]
    weight_files: list[Path]

    @property
    def quantized(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.dtype not in tensor_types.OF_DTYPE]


def open_gguf(source: str | os.PathLike[str]) -> GgufModel:
    path = existing_file(source)
    metadata, tensors = _read_header(path)
    files = _parts(path, metadata)
    for number, file in enumerate(files[1:], 1):
        part, more = _read_header(file)
        expected = [number, *map(metadata.integer, _SPLIT_KEYS[1:])]
        if list(map(part.integer, _SPLIT_KEYS)) != expected:
            raise ValueError(f"{file} is not part {number + 1} of the model that {path} begins")
        tensors += more
    if files[1:] and (total := metadata.integer("split.tensors.count")) != len(tensors):
        raise ValueError(
            f"the parts of {path} hold {len(tensors)} tensors, and should hold {total}"
        )
    seen: dict[str, Tensor] = {}
    for tensor in tensors:
        if seen.setdefault(tensor.name, tensor) is not tensor:
            raise ValueError(f"{path} has two tensors named {tensor.name}")
    for key in _SPLIT_KEYS:
        metadata.pop(key, None)
    return GgufModel(metadata, tensors, files)


def existing_file(source: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(source))
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"there is no file named '{source}'")
    check_readable(path)
    return path


def has_magic(path: Path) -> bool:
    with open_regular(path) as file:
        return file.read(len(MAGIC)) == MAGIC


def alignment_of(metadata: Metadata) -> int:
    alignment = metadata.integer("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"the GGUF key general.alignment must be a power of two, not {alignment}")
    return alignment


def _parts(first: Path, metadata: Metadata) -> list[Path]:
    count = metadata.integer("split.count")
    if count <= 1:
        return [first]
    if number := metadata.integer("split.no"):
        raise ValueError(f"{first} is part {number + 1} of {count}: give the first part")
    ending = f"-00001-of-{count:05}.gguf"
    if not (match := re.fullmatch(f"(.*){re.escape(ending)}", first.name, re.DOTALL)):
        raise ValueError(f"{first} is the first of {count} parts, so its name must end in {ending}")
    parts = []
    for number in range(1, count + 1):
        parts.append(first.with_name(f"{match[1]}-{number:05}-of-{count:05}.gguf"))
        if not parts[-1].exists():
            raise FileNotFoundError(f"the part {parts[-1]} is missing")
    return parts


def _read_header(path: Path) -> tuple[Metadata, list[Tensor]]:
    check_readable(path)
    with open_regular(path) as file:
        cursor = Cursor(file, path, LARGEST_HEADER)
        if cursor.size < len(MAGIC) or cursor.take(len(MAGIC)) != MAGIC:
            raise ValueError(f"{path} is not a GGUF file")
        if (version := cursor.integer(4)) not in _VERSIONS:
            kind = "big-endian" if version and version % 2**16 == 0 else f"of version {version}"
            raise ValueError(f"{path} is {kind}, and only little-endian GGUF 2 and 3 are read")
        tensor_count, key_count = cursor.count(8, 24), cursor.count(8, 13)
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise ValueError(f"{path} has more than the limit of {_MOST_ENTRIES:,} keys or tensors")
        metadata = Metadata()
        for _ in range(key_count):
            if (key := _text(cursor)) in metadata:
                raise ValueError(f"{path} has the key {key} twice")
            metadata[key] = _value(cursor, key)
        entries = [_entry(cursor) for _ in range(tensor_count)]
    alignment = alignment_of(metadata)
    start = place = cursor.position + -cursor.position % alignment
    tensors = []
    for name, type, shape, offset in entries:
        # llama.cpp allows no gap either.
        if start + offset != place:
            raise ValueError(
                f"{path} has a bad offset for {name}: {offset:,}, not {place - start:,}"
            )
        size = tensor_types.byte_count(type, shape)
        if place + size > cursor.size:
            raise ValueError(
                f"{path} is truncated: {name} ends at byte {place + size:,} of {cursor.size:,}"
            )
        read = functools.partial(_read_values, path, place, type, shape)
        tensors.append(Tensor(name, tensor_types.DTYPES.get(type, type), shape, read))
        place += size + -size % alignment
    return metadata, tensors


def _text(cursor: Cursor) -> str:
    return as_text(cursor.take(cursor.integer(8)))


def _value(cursor: Cursor, key: str) -> Value:
    kind, start = cursor.integer(4), cursor.position
    item, count = (cursor.integer(4), cursor.integer(8)) if kind == Kind.ARRAY else (kind, 1)
    if item == Kind.STRING:
        cursor.skip_strings(count)
    elif item in NUMBERS:
        cursor.take(count * NUMBERS[Kind(item)].itemsize)
    else:
        raise ValueError(f"{cursor.path} is damaged: the key {key} has values of type {item}")
    return Value(Kind(kind), cursor.since(start))


def _entry(cursor: Cursor) -> tuple[str, str, tuple[int, ...], int]:
    """A tensor's name, type, shape and offset."""
    name, axes = _text(cursor), cursor.integer(4)
    check_name(name, cursor.path)
    what = f"{name} in {cursor.path}"
    if axes > _MOST_AXES:
        raise ValueError(f"{what} has {axes:,} axes, and the limit is {_MOST_AXES}")
    shape = tuple(cursor.integer(8) for _ in range(axes))[::-1]
    check_shape(shape, what)
    if (number := cursor.integer(4)) not in tensor_types.BY_ID:
        raise ValueError(f"{what} has the unknown type {number}")
    if not tensor_types.fits(type := tensor_types.BY_ID[number], shape):
        raise ValueError(f"{what} is damaged: its rows do not divide into blocks of {type}")
    return name, type, shape, cursor.integer(8)


def _read_values(path: Path, place: int, type: str, shape: tuple[int, ...]) -> np.ndarray:
    data = np.empty(tensor_types.byte_count(type, shape), np.uint8)
    with open_regular(path) as file:
        file.seek(place)
        if file.readinto(data.data) != data.size:
            raise ValueError(f"{path} was truncated while it was being read")
    if type in tensor_types.DTYPES:
        return data.view(tensor_types.DTYPES[type]).reshape(shape)
    if not data.size:
        return np.empty(shape, np.float32)
    rows = data.reshape(*shape[:-1], -1)
    for layout in nq.LAYOUTS:
        if layout == type:
            return nq.decode(rows, layout)
    try:
        return gguf.dequantize(rows, tensor_types.type_id(type))
    except NotImplementedError:
        raise ValueError(f"{path} has a tensor of type {type}, which cannot be decoded") from None
