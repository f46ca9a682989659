"""Runs code in a child process that has little memory to spare."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SPARE_BYTES = 200 * 2**20

_CHILD = """
import json, resource, sys
{script}
with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + {spare}
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
try:
    bytes({spare} + 2**20)
except MemoryError:
    print(json.dumps({{name: attempt(case) for name, case in json.load(sys.stdin).items()}}))
else:
    sys.exit("the cap has no effect")
"""


def attempts_under_a_cap(script, cases):
    """`script` defines `attempt(case)`. Returns its result for each of the named `cases`."""
    if sys.platform != "linux":
        pytest.skip("the cap on memory needs Linux")
    child = subprocess.run(
        [sys.executable, "-c", _CHILD.format(script=script, spare=SPARE_BYTES)],
        input=json.dumps(cases, default=str),
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=300,  # A reader that waits on a pipe would never return.
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


def write_sparse(path, start, size):
    """A large file that takes no room on the disk."""
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path
