"""The parts of a GPU's check, the most valuable first."""

import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

_MOST_WORKERS = 8
_HARDWARE = "tests/cuda/hardware"


class MissingError(Exception):
    """A part needs something that this machine lacks."""


def _need_modules(*names: str) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise MissingError(f"{name} is not installed")


@dataclass(frozen=True)
class Tests:
    purpose: str
    paths: tuple[str, ...]
    #: Whether several processes may share the GPU. Most of a test's time is spent compiling.
    in_parallel: bool = True

    def command(self, record: Path, match: str, rehearse: bool) -> list[str]:
        _need_modules("pytest", "hypothesis")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *self.paths, "-k", match]
        command += ["-p", "benchmarks.cuda.record_tests", f"--record={record}"]
        command += ["--continue-on-collection-errors", f"--device={'ptx' if rehearse else 'cuda'}"]
        if self.in_parallel and not rehearse and importlib.util.find_spec("xdist"):
            command += ["-n", str(min(os.cpu_count() or 1, _MOST_WORKERS))]
        return command


@dataclass(frozen=True)
class Sanitized:
    purpose: str
    tool: str

    def command(self, record: Path, match: str, rehearse: bool) -> list[str]:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        folders = os.pathsep.join([*os.get_exec_path(), str(toolkit)])
        sanitizer = shutil.which("compute-sanitizer", path=folders)
        if sanitizer is None:
            raise MissingError("compute-sanitizer is neither on the PATH nor in $CUDA_HOME/bin")
        tests = Tests(self.purpose, ("tests/cuda/test_traversals.py",), in_parallel=False)
        # Every failed call of the driver would count, such as a library's test for a context.
        options = ["--tool", self.tool, "--error-exitcode", "9", "--report-api-errors", "no"]
        return [sanitizer, *options, *tests.command(record, match, rehearse)]


@dataclass(frozen=True)
class Timings:
    purpose: str
    suite: str
    size: int

    def command(self, record: Path, match: str, rehearse: bool) -> list[str]:
        _need_modules("torch")
        command = [sys.executable, "-m", "benchmarks.cuda.record_cases", self.suite, str(self.size)]
        return [*command, f"--record={record}", f"--match={match}", *["--rehearse"] * rehearse]


Part = Tests | Sanitized | Timings
PARTS: dict[str, Part] = {
    "libraries": Tests(
        "graphs, streams and allocators of torch, CuPy, JAX and Numba",
        ("tests/cuda/test_graphs.py", _HARDWARE, f"--ignore={_HARDWARE}/test_bulk.py"),
    ),
    "kernels": Tests(
        "every traversal and byte layout, against the CPU and the oracle",
        ("tests/cuda/test_traversals.py", "tests/layouts"),
    ),
    "bandwidth": Timings("bytes per second on 1 GiB, against a copy", "gpu_bandwidth", 1 << 28),
    "memcheck": Sanitized("accesses that are out of bounds or misaligned", "memcheck"),
    "arithmetic": Tests(
        "the rest of the tests that take a device",
        ("tests", "--ignore=tests/cuda", "--ignore=tests/layouts"),
    ),
    "racecheck": Sanitized("races on shared memory", "racecheck"),
    "replayed-1M": Timings("graph replays against torch's, on 1M values", "gpu_replayed", 1 << 20),
    "peers-256M": Timings("calls against torch's, on 256M values", "gpu_peers", 1 << 28),
    "bulk": Tests(
        "every float32, and more than 2^32 elements",
        (f"{_HARDWARE}/test_bulk.py",),
        in_parallel=False,
    ),
    "replayed-16M": Timings("graph replays, on 16M values", "gpu_replayed", 1 << 24),
    "peers-16M": Timings("calls, on 16M values", "gpu_peers", 1 << 24),
    "peers-1M": Timings("calls, on 1M values", "gpu_peers", 1 << 20),
}
