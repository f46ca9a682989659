"""Runs a job for each of many names, each in a forked process, one a core, and can resume."""

import gc
import json
import os
import resource
import sys
import tempfile
import traceback
from pathlib import Path

_MOST_SECONDS, _MOST_BYTES = 300, 8 << 30


def run_each(job, names, folder, warm_up):
    """`{name: job(name, scratch)}`, or `{"error": ...}` for one that raises or dies.

    Each result is a file in `folder`, and a name that has one is not run again. `warm_up(scratch)`
    runs first, in this process, so that no child has to import or compile what it needs.
    """
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name}.json" for name in names}
    if missing := [name for name in names if not paths[name].exists()]:
        with tempfile.TemporaryDirectory() as scratch:
            warm_up(Path(scratch))
        gc.freeze()
    waiting, running = missing[::-1], {}
    for done in range(1, len(missing) + 1):
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            name, scratch = waiting.pop(), tempfile.TemporaryDirectory()
            if not (child := os.fork()):
                _run_and_exit(job, name, Path(scratch.name), paths[name])
            running[child] = name, scratch
        child, status, usage = os.wait4(-1, 0)
        name, scratch = running.pop(child)
        scratch.cleanup()
        if not paths[name].exists():
            paths[name].write_text(json.dumps({"error": f"its process ended with {status:#x}"}))
        seconds = usage.ru_utime + usage.ru_stime
        print(f"{done}/{len(missing)} {name} {seconds:.1f} s", file=sys.stderr, flush=True)
    return {name: json.loads(path.read_text()) for name, path in paths.items()}


def described(error):
    where = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split()) or f"in {where.name}: {where.line}"
    return f"{type(error).__name__}: {text}"[:300]


def _run_and_exit(job, name, scratch, path):
    try:
        resource.setrlimit(resource.RLIMIT_CPU, (_MOST_SECONDS, _MOST_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
        gc.disable()
        # Some progress bars heed no setting.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        try:
            result = job(name, scratch)
        except Exception as error:  # Each architecture objects in its own way.
            result = {"error": described(error)}
        path.write_text(json.dumps(result, indent=1))
    finally:
        os._exit(0)
