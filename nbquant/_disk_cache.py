"""Compiled kernels on disk.

Numba's own cache keeps running old code after an edit to another file, and two processes that
write it together can cross their entries. Here an entry is one file, named after everything that
shaped its code, replaced atomically and verified by a checksum. Any fault means compiling again.
"""

import contextlib
import functools
import hashlib
import os
import sys
import uuid
from pathlib import Path

import llvmlite
import numba
import numpy as np

_CHECKSUM_BYTES = 32


def read(key: str) -> bytes | None:
    """The entry's payload, or None if it is missing or damaged."""
    try:
        content = _path(key).read_bytes()
    except OSError:
        return None
    payload = content[_CHECKSUM_BYTES:]
    return payload if content[:_CHECKSUM_BYTES] == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Stores the entry if it can: a read-only or full disk only costs time."""
    path = _path(key)
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(key, payload) + payload)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(f"{_build()} {key}".encode() + payload).digest()


def _path(key: str) -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(numba.config.CACHE_DIR or user_cache)
    return root / "nbquant" / _build() / hashlib.sha256(key.encode()).hexdigest()[:32]


@functools.cache
def _build() -> str:
    """A digest of the package's sources and of the compilers."""
    versions = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
    digest = hashlib.sha256(repr(versions).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
