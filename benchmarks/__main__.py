"""`python -m benchmarks [FILTER] [--peers] [--json FILE] [--avx2] [--check]`."""

import argparse
import dataclasses
import importlib
import json
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from benchmarks import avx2, machine, suites
from benchmarks.harness import Case, MismatchError, MissingPeerError, Result, checked_calls, measure
from benchmarks.suites import PEER_SUITES, time_unit


def main(suites: ModuleType = suites, prog: str = "python -m benchmarks") -> None:
    parser = argparse.ArgumentParser(prog=prog, description=suites.__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex for 'suite: case'")
    parser.add_argument("--peers", action="store_true", help=f"only {', '.join(PEER_SUITES)}")
    parser.add_argument("--rounds", type=int, help="in place of each case's own number")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    parser.add_argument("--check", action="store_true", help="check the peers, and time nothing")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {arguments.rounds}")
    warnings.simplefilter("ignore")

    if arguments.avx2:
        try:
            avx2.hold()
        except RuntimeError as error:
            parser.error(f"--avx2: {error}")
        print(f"Not held to AVX2: {', '.join(avx2.NOT_HELD)}.")
    chosen = list(_matching_cases(suites, arguments.filter))
    chosen = [pair for pair in chosen if pair[0] in PEER_SUITES or not arguments.peers]
    if not chosen:
        parser.error(f"no case matches {arguments.filter!r}")
    machine.match_torch_threads()
    run = {"machine": machine.describe(arguments.avx2), "suites": {}}
    print(machine.details(run["machine"]))

    mismatches = 0
    for suite, case in chosen:
        try:
            if arguments.check:
                outcome = ", ".join(checked_calls(case.prepare(), suite in PEER_SUITES))
            else:
                result = measure(case, arguments.rounds or case.rounds, suite in PEER_SUITES)
                run["suites"].setdefault(suite, []).append(result)
                outcome = _figures(suite, result)
        except MissingPeerError as error:
            outcome = f"skipped: {error}"
        except MismatchError as error:
            mismatches += 1
            outcome = f"MISMATCH: {error}"
        print(f"{suite + ': ' + case.name:<62}{outcome}", flush=True)
        if arguments.json and run["suites"]:
            arguments.json.write_text(json.dumps(run, indent=1, default=dataclasses.asdict) + "\n")
    if mismatches:
        sys.exit(f"{mismatches} of {len(chosen)} cases failed a check, and were not timed")


def _matching_cases(suites: ModuleType, pattern: str) -> Iterator[tuple[str, Case]]:
    for suite in (module.name for module in pkgutil.iter_modules(suites.__path__)):
        for case in importlib.import_module(f"{suites.__name__}.{suite}").cases():
            if re.search(pattern, f"{suite}: {case.name}"):
                yield suite, case


def _figures(suite: str, result: Result) -> str:
    unit, per_second = time_unit(suite)
    ours, theirs = (per_second * result.seconds[name] for name in ("nbquant", result.fastest_peer))
    verdict = "" if result.ratio >= result.target else "  BELOW TARGET"
    for peer, target in result.peer_targets.items():
        if result.ratios[peer] < target:
            verdict += f"  BELOW {target:g}x BESIDE {peer} ({result.ratios[peer]:.2f}x)"
    return (
        f"{ours:10.3f} {unit} {result.ratio:7.2f}x (target {result.target:.3g}x) "
        f"{result.fastest_peer} {theirs:.3f} {unit}{verdict}"
    )


if __name__ == "__main__":
    main()
