"""Runs the programs of llama.cpp, which `make peers` installs beside the virtual environment."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PREFIX = Path(os.environ.get("LLAMA_PREFIX", f"{sys.prefix}-llama"))


def run(program, *arguments):
    path = PREFIX / "bin" / f"llama-{program}"
    if not path.exists():
        pytest.skip("llama.cpp is not installed")
    done = subprocess.run(
        [path, *map(str, arguments)], capture_output=True, text=True, errors="replace", timeout=120
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def planned_types(source, mix, *options):
    """The type of each tensor, in the order of the file that `llama-quantize` would write."""
    log = run("quantize", "--dry-run", *options, source, mix).stderr
    types = {}
    for entry in re.split(r"^\[ *\d+/ *\d+\] ", log, flags=re.MULTILINE)[1:]:
        name, old = re.match(r"(\S+) +- \[.*?\], type = +(\w+)", entry).groups()
        new = re.search(r"MiB \((\w+)\)", entry.splitlines()[0])
        types[name] = (new[1] if new else old).lower()
    return types
