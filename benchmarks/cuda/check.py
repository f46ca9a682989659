"""Runs the hardware tests, the sanitizer and the benchmarks on a GPU, part by part.

Each part is a process of its own, and writes FOLDER/PART.jsonl for `benchmarks.publish`.
"""

import argparse
import collections
import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.cuda import records
from benchmarks.cuda.parts import PARTS, MissingError

ROOT = Path(__file__).parent.parent.parent
_LIMIT_SECONDS = 540
_KEPT_LINES = 200
_PACKAGES = ("numba-cuda", "torch", "cupy-cuda12x", "cupy-cuda13x", "jax")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda.check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="by default, all of them")
    add("--list", action="store_true", help="name the parts, in order, and stop")
    add("--out", type=Path, default=Path("gpu-results"), metavar="FOLDER")
    add("--limit", type=float, default=_LIMIT_SECONDS, metavar="SECONDS", help="for each part")
    add("--match", default="", metavar="TEXT", help="only tests and cases with this in their name")
    add("--rehearse", action="store_true", help="without a GPU: simulated, and not publishable")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"PART must be one of {', '.join(PARTS)}, not {unknown[0]!r}")
    if options.list:
        print("\n".join(f"{name:<14}{part.purpose}" for name, part in PARTS.items()))
        return 0

    machine = {"gpu": None} if options.rehearse else _gpu()
    machine["packages"] = _versions()
    options.out.mkdir(parents=True, exist_ok=True)
    finished = [_run_part(name, machine, options) for name in options.parts or PARTS]
    print(*(f"{each.part:<14}{each.status}: {each.counts()}" for each in finished), sep="\n")
    return int(any(each.status in ("failed", "out of time") for each in finished))


def _gpu() -> dict[str, Any]:
    """Describes the first GPU, without taking a context on it, or exits."""
    try:
        from nbquant.cuda import _driver

        _driver.start()
        name = _driver._call("cuDeviceGetName", 256, _driver._call("cuDeviceGet", 0))
        major, minor = divmod(_driver._call("cuDriverGetVersion") // 10, 100)
    except ImportError as error:
        sys.exit(f"This check needs numba-cuda: pip install '.[cuda13]' ({error}).")
    except RuntimeError:
        sys.exit("This check needs an NVIDIA GPU and its driver, and found none.")
    return {"gpu": name.split(b"\0")[0].decode(), "driver": f"CUDA {major}.{minor}"}


def _versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _run_part(name: str, machine: dict[str, Any], options: argparse.Namespace) -> records.Record:
    print(f"== {name}: {PARTS[name].purpose}", flush=True)
    path, start = options.out.resolve() / f"{name}.jsonl", time.monotonic()
    path.unlink(missing_ok=True)
    records.append(path, part=name, machine=machine, match=options.match)
    try:
        command = PARTS[name].command(path, options.match, options.rehearse)
    except MissingError as error:
        print(error)
        status, output = "not run", str(error)
    else:
        status, output = _run(command, options.limit)
    records.end(path, status=status, seconds=time.monotonic() - start, output=output)
    return records.Record.read(path)


def _run(command: list[str], limit: float) -> tuple[str, str]:
    """The command's status and the end of its output. Nothing that it started is left running."""
    lines: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    )

    def echo() -> None:
        with process.stdout:
            for line in process.stdout:
                lines.append(line)
                print(line, end="", flush=True)

    reader = threading.Thread(target=echo, daemon=True)
    reader.start()
    try:
        status = "failed" if process.wait(limit) else "passed"
    except subprocess.TimeoutExpired:
        status = "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the driver may not end even now.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
    reader.join(5)
    return status, "".join(lines.copy())


if __name__ == "__main__":
    # A part has its own process group, which only `_run` stops.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
