"""The values of a GGUF header. They stay encoded, so a vocabulary is copied as one piece."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gguf import GGUFValueType as Kind

NUMBERS = {
    **{Kind[name.upper()]: np.dtype(name) for name in ("float32", "float64", "bool")},
    **{Kind[f"INT{bits}"]: np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{Kind[f"UINT{bits}"]: np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_ARRAY = struct.Struct("<IQ")
_LENGTH = struct.Struct("<Q")

Scalar = bool | int | float | str


class Value(NamedTuple):
    kind: Kind
    data: bytes

    @classmethod
    def of(cls, value: Scalar | Sequence[str] | np.ndarray) -> "Value":
        """llama.cpp insists on exact types: uint32 for an integer, and float32 for a real."""
        if isinstance(value, str):
            return cls(Kind.STRING, packed_text(value))
        if isinstance(value, int | float):
            kind = {bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32}[type(value)]
            return cls(kind, np.array(value, NUMBERS[kind]).tobytes())
        if isinstance(value, np.ndarray):
            kind, items = Kind[value.dtype.name.upper()], value.tobytes()
        else:
            kind, items = Kind.STRING, b"".join(map(packed_text, value))
        return cls(Kind.ARRAY, _ARRAY.pack(kind, len(value)) + items)

    def first(self) -> Scalar | None:
        """The value, or the first of an array, as for a setting that can differ by layer."""
        kind, data = self
        if kind == Kind.ARRAY:
            kind, data = Kind(_ARRAY.unpack_from(data)[0]), data[_ARRAY.size :]
        if not data:
            return None
        if kind == Kind.STRING:
            return as_text(data[_LENGTH.size :][: _LENGTH.unpack_from(data)[0]])
        return np.frombuffer(data, NUMBERS[kind], 1).item()


class Metadata(dict[str, Value]):
    def integer(self, key: str, default: int = 0) -> int:
        value = self[key].first() if key in self else default
        if not isinstance(value, int):
            raise ValueError(f"the GGUF key {key} must be an integer, not {value!r}")
        return value

    def text(self, key: str) -> str:
        """Empty if there is none."""
        value = self[key].first() if key in self else None
        return value if isinstance(value, str) else ""


def as_text(data: bytes) -> str:
    """Bytes that are not UTF-8 survive a round trip through `packed_text`."""
    return data.decode(errors="surrogateescape")


def packed_text(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return _LENGTH.pack(len(data)) + data
