"""Checks that come before any parser, so that a file cannot ask for endless time or memory."""

from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np

#: The safetensors library neither writes nor reads a longer header.
LARGEST_HEADER = 100_000_000

_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")


class JsonLimits(NamedTuple):
    """A parser takes dozens of bytes for each value, and a stack frame for each level."""

    #: In bytes.
    size: int
    #: At every level. An empty list or object counts twice.
    values: int
    depth: int = 32

    def check_size(self, what: object, size: int) -> None:
        if size > self.size:
            raise ValueError(f"{what} has {size:,} bytes, and the limit is {self.size:,}")

    def check(self, what: object, text: bytes) -> None:
        """Measures UTF-8 text without parsing it. Whether it is JSON is left to the parser."""
        self.check_size(what, len(text))
        marks = _punctuation(text)
        if marks.count(b",") + marks.count(b"[") >= self.values:
            raise ValueError(f"{what} has more than the limit of {self.values:,} values")
        if _depth(marks) > self.depth:
            raise ValueError(f"{what} is nested deeper than the limit of {self.depth} levels")


def open_regular(path: Path) -> BufferedReader:
    """Opening a pipe can wait for ever, and a device can have no end."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError(f"{path} must be a regular file, not a pipe, socket or device")
    return path.open("rb")


def _punctuation(text: bytes) -> bytes:
    """The commas and brackets that are outside strings."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(_BRACES_AS_BRACKETS, _ALL_BUT_PUNCTUATION), np.uint8)
    is_outside = ~np.logical_xor.accumulate(marks == ord('"'))
    return marks[is_outside].tobytes().replace(b'"', b"")


def _depth(marks: bytes) -> int:
    # A parser stops at a bracket that closes nothing, so the levels before it are all that count.
    brackets = marks.replace(b",", b"")[: 2 * marks.count(b"[")]
    levels = np.where(np.frombuffer(brackets, np.uint8) == ord("["), np.int32(1), np.int32(-1))
    return int(levels.cumsum(out=levels).max(initial=0))
