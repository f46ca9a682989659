"""Keeps the cache from growing without end, by removing what has gone unused the longest.

Only this user's plain files with the name and the place of an entry are removed, and then the build
folders that this leaves empty. Another process may be doing the same, so any file may vanish.
"""

import contextlib
import functools
import os
import re
import stat
import time
from pathlib import Path
from typing import NamedTuple

from nbquant._backend.disk_cache import files

#: Enough for several environments that are in use side by side.
MOST_BUILDS = 8
#: Room for thousands of kernels.
MOST_BYTES_PER_BUILD = 256 << 20
IDLE_BUILD_SECONDS = 30 * 24 * 3600
ABANDONED_WRITE_SECONDS = 3600

#: Version 0.1.0 kept every user's builds in this folder of the root.
_FORMER_FOLDER = "nbquant"


class _Entry(NamedTuple):
    last_used: float
    size: int
    path: Path


def prune_around(build: Path) -> None:
    """Prunes after a write to the folder `build`."""
    _remove_old_builds(build)
    total = 0
    for entry in sorted(_entries(build), reverse=True):
        total += entry.size
        if total > MOST_BYTES_PER_BUILD:
            _remove(entry)


@functools.cache  # Once in a process is enough.
def _remove_old_builds(current: Path) -> None:
    parents = current.parent, current.parent.with_name(_FORMER_FOLDER)
    builds = {
        folder: _entries(folder)
        for parent in parents
        for folder in _ours(parent, files.BUILD_NAME, stat.S_IFDIR)
    }

    def last_used(folder: Path) -> float:
        return max((entry.last_used for entry in builds[folder]), default=0)

    now = time.time()
    recent = [folder for folder in builds if now - last_used(folder) < IDLE_BUILD_SECONDS]
    others = sorted(set(recent) - {current}, key=last_used, reverse=True)
    kept = {current, *others[: MOST_BUILDS - 1]}
    for folder, entries in builds.items():
        for entry in entries:
            is_abandoned = entry.path.suffix and now - entry.last_used > ABANDONED_WRITE_SECONDS
            if is_abandoned or folder not in kept:
                _remove(entry)
        if folder not in kept:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _entries(build: Path) -> list[_Entry]:
    # Reading sets the time of modification. For version 0.1.0, only the time of access shows it.
    return [
        _Entry(max(status.st_mtime, status.st_atime), status.st_size, path)
        for path, status in _ours(build, files.ENTRY_NAME, stat.S_IFREG).items()
    ]


def _ours(folder: Path, name: re.Pattern[str], file_type: int) -> dict[Path, os.stat_result]:
    """What this user owns in `folder` with such a name and type. No link is followed."""
    try:
        paths = [] if folder.is_symlink() else list(folder.iterdir())
    except OSError:
        return {}
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.lstat()
            is_ours = status.st_uid == files.user() and stat.S_IFMT(status.st_mode) == file_type
            if is_ours and name.fullmatch(path.name):
                found[path] = status
    return found


def _remove(entry: _Entry) -> None:
    with contextlib.suppress(OSError):
        entry.path.unlink()
