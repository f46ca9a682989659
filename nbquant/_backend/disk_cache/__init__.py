"""Compiled kernels on disk.

Numba's own cache keeps running old code after an edit to another file, and two processes that
write it together can cross their entries. Here an entry is one file, named after everything that
shaped its code, replaced atomically and verified by a checksum. Any fault means compiling again.

The package's own code is accounted for here. A key must spell out the rest: the operands, the
target and the compiler's settings. What `covers` rejects must not be read or written.
"""

import contextlib
import hashlib

from nbquant._backend.disk_cache import build, files, pruning
from nbquant._backend.disk_cache.build import covers

__all__ = ["covers", "read", "write"]

_CHECKSUM_BYTES = 32


def read(key: str) -> bytes | None:
    """The entry's payload, or None if it is missing, damaged or not to be trusted."""
    try:
        folder = files.build_folder(build.digest())
        content = files.read(files.entry(folder, key))
    except (OSError, build.UnknownBuildError):
        return None
    payload = content[_CHECKSUM_BYTES:]
    return payload if content[:_CHECKSUM_BYTES] == _checksum(folder.name, key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Stores the entry if it can: a read-only or full disk only costs time."""
    with contextlib.suppress(OSError, build.UnknownBuildError):
        folder = files.build_folder(build.digest(), create=True)
        try:
            files.write(files.entry(folder, key), _checksum(folder.name, key, payload) + payload)
        finally:  # A full disk needs it most.
            pruning.prune_around(folder)


def _checksum(build_digest: str, key: str, payload: bytes) -> bytes:
    return hashlib.sha256(f"{build_digest} {key}".encode() + payload).digest()
