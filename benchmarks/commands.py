"""Measures whole commands, and keeps their figures. Linux only."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.ggml import build


class Results:
    """Figures that outlive an interrupted run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known = json.loads(path.read_text()) if path.exists() else {}

    def has(self, key: tuple[Any, ...]) -> bool:
        return _name(key) in self._known

    def get(self, key: tuple[Any, ...], measure: Callable[..., Any], *arguments: Any) -> Any:
        name = _name(key)
        if name not in self._known:
            self._known[name] = measure(*arguments)
            partial = self._path.with_suffix(".partial")
            partial.write_text(json.dumps(self._known, indent=1))
            partial.replace(self._path)
        return self._known[name]


def _name(key: tuple[Any, ...]) -> str:
    return " ".join(map(str, (build(), *key)))


def watch(command: list[Any], out: Path) -> tuple[float, int]:
    """Seconds and private bytes. These are sampled: the kernel's peak counts mapped files too."""
    shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
    start, peak = time.perf_counter(), 0
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as child,
    ):
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"RssAnon:\s+(\d+) kB", status))])
            time.sleep(0.01)
        if child.returncode:
            log.seek(0)
            sys.exit(log.read().decode(errors="replace")[-2000:])
    return time.perf_counter() - start, 1024 * peak


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
