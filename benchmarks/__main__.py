"""`python -m benchmarks [FILTER] [--json FILE]`."""

import argparse
import dataclasses
import importlib
import json
import pkgutil
import re
import warnings
from pathlib import Path
from types import ModuleType

from benchmarks import suites
from benchmarks.harness import Result, measure


def main(suites: ModuleType = suites, prog: str = "python -m benchmarks") -> None:
    parser = argparse.ArgumentParser(prog=prog, description=suites.__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex for 'suite: case'")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    results: dict[str, list[Result]] = {}
    for suite in (module.name for module in pkgutil.iter_modules(suites.__path__)):
        for case in importlib.import_module(f"{suites.__name__}.{suite}").cases():
            if re.search(arguments.filter, f"{suite}: {case.name}"):
                result = measure(case, arguments.rounds)
                results.setdefault(suite, []).append(result)
                print(_line(suite, result), flush=True)
                if arguments.json:
                    text = json.dumps(results, indent=1, default=dataclasses.asdict)
                    arguments.json.write_text(text + "\n")
    if not results:
        parser.error(f"no case matches {arguments.filter!r}")


def _line(suite: str, result: Result) -> str:
    ours, theirs = (1e3 * result.seconds[name] for name in ("nbquant", result.fastest_peer))
    verdict = "" if result.ratio >= result.target else "  BELOW TARGET"
    return (
        f"{suite + ': ' + result.name:<62}{ours:10.4f} ms {result.ratio:7.2f}x "
        f"(target {result.target:g}x) {result.fastest_peer} {theirs:.4f} ms{verdict}"
    )


if __name__ == "__main__":
    main()
