"""Where entries lie, and which of them can be trusted.

An entry is `ROOT/nbquant-USER/BUILD/NAME`. Loading one runs it, so it and both folders must belong
to this user, be writable by nobody else, and not be links. `ROOT` itself may be shared.
Whatever stands in the way raises `OSError`.
"""

import contextlib
import hashlib
import os
import re
import stat
import uuid
from pathlib import Path

from numba import config

BUILD_NAME = re.compile(r"[0-9a-f]{16}")
#: An entry that is still being written has the suffix.
ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{32})?")

#: Windows keeps neither owners nor modes in `stat`, and reports every file as user 0's.
_HAS_OWNERS = hasattr(os, "geteuid")
#: A link is not followed, and a pipe is not waited for.
_PLAIN_FILES_ONLY = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


def user() -> int:
    return os.geteuid() if _HAS_OWNERS else 0


def build_folder(build: str, create: bool = False) -> Path:
    users_folder = _root() / f"nbquant-{user()}"
    for folder in users_folder, users_folder / build:
        if create:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(folder.lstat(), stat.S_IFDIR)
    return folder


def entry(folder: Path, key: str) -> Path:
    return folder / hashlib.sha256(key.encode()).hexdigest()[:32]


def read(path: Path) -> bytes:
    """Also marks the entry as used, so that pruning spares it."""
    with open(path, "rb", opener=_open_private) as file:
        _require_private(os.fstat(file.fileno()), stat.S_IFREG)
        content = file.read()
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def write(path: Path, content: bytes) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        with open(partial, "xb", opener=_open_private) as file:
            file.write(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _root() -> Path:
    if config.CACHE_DIR:
        return Path(os.path.expanduser(config.CACHE_DIR))
    # Without a home, `~` stays as it is, and would name a folder in the working directory.
    for folder in os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"):
        if os.path.isabs(folder):
            return Path(folder)
    raise FileNotFoundError("this user has no home")


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | _PLAIN_FILES_ONLY, 0o600)


def _require_private(status: os.stat_result, file_type: int) -> None:
    others_can_write = _HAS_OWNERS and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if stat.S_IFMT(status.st_mode) != file_type or status.st_uid != user() or others_can_write:
        raise PermissionError("another user could have written this")
