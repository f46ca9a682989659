"""Times one suite for `benchmarks.cuda.check`, and adds each case to the part's record."""

import argparse
import dataclasses
import importlib
import sys
import traceback
import warnings
from pathlib import Path

from benchmarks.cuda import records
from benchmarks.cuda.operations import COLUMNS
from benchmarks.harness import measure

_ROUNDS = 5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite")
    parser.add_argument("size", type=int)
    parser.add_argument("--record", type=Path, required=True)
    parser.add_argument("--match", default="")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    suite = importlib.import_module(f"benchmarks.cuda.suites.{options.suite}")
    place, size = ("cpu", 2 * COLUMNS) if options.rehearse else ("cuda", options.size)
    failures = 0
    for case in suite.cases(place, (size,)):
        if options.match not in case.name:
            continue
        try:
            result = measure(case, 1 if options.rehearse else _ROUNDS)
        except Exception:
            failures += 1
            fields, text = {"outcome": "failed", "why": traceback.format_exc()}, "failed"
        else:
            fields = {"outcome": "timed", "result": dataclasses.asdict(result)}
            text = f"{result.ratio:.2f}x {result.fastest_peer}"
        records.append(options.record, case=case.name, suite=options.suite, **fields)
        print(f"{case.name}: {text}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
