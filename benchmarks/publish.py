"""`python -m benchmarks.publish FILE...` rewrites the manual's tables and draws its chart.

A `.json` file is from `python -m benchmarks --json`. Each suite's table replaces the one below its
`<!-- suite -->` mark, or from a run with `--avx2`, its `<!-- suite avx2 -->` mark. A `.jsonl` file
is a part of `benchmarks.cuda.check`, whose tables go between `<!-- name -->` and `<!-- /name -->`,
each under the name of its GPU. A case or a part that is in several files is taken from the last.

The comparisons with peers are in docs/performance.md, and README.md sums them up. Their targets,
and all the other suites, are in benchmarks/README.md.
"""

import argparse
import importlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import chart, tables
from benchmarks import machine as machines
from benchmarks.cuda.parts import PARTS
from benchmarks.cuda.records import Record
from benchmarks.harness import Result
from benchmarks.suites import PEER_SUITES

ROOT = Path(__file__).parent.parent
FRONT, MANUAL, README = "README.md", "docs/performance.md", "benchmarks/README.md"
_AVX2_SUITES = (*PEER_SUITES, "searches")
_MANUAL_SUITES = (*_AVX2_SUITES, "fusion", "startup", "gpu_peers")
_PAGE_OF_MARK = {"summary": FRONT} | dict.fromkeys(("machines", *_MANUAL_SUITES), MANUAL)
_AVX2 = " avx2"
_CHARTED_SUITES = ("affine", "formats")


class _Run(NamedTuple):
    machine: dict[str, Any]
    suites: dict[str, list[Result]]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="FILE")
    paths = parser.parse_args(arguments).results
    pages = {name: (ROOT / name).read_text() for name in (FRONT, MANUAL, README)}
    try:
        runs = _cpu_runs([path for path in paths if path.suffix != ".jsonl"])
        for run in runs:
            _write_cpu_run(pages, run)
        for name, text in _gpu_sections([p for p in paths if p.suffix == ".jsonl"]).items():
            _replace_section(pages, name, text)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for name, text in pages.items():
        (ROOT / name).write_text(text)
    for machine, suites in runs:
        if not machine["is_held_to_avx2"] and suites.keys() >= set(_CHARTED_SUITES):
            results = [result for suite in _CHARTED_SUITES for result in suites[suite]]
            chart.draw(results, ROOT / "docs" / "speed.png")


def _replace_table(pages: dict[str, str], name: str, table: str) -> None:
    _replace(pages, name, r"(\|.*\n)*", table)


def _replace_section(pages: dict[str, str], name: str, text: str) -> None:
    _replace(pages, name, rf"(?s:.*?)(?=<!-- /{name} -->)", text)


def _replace(pages: dict[str, str], name: str, old: str, new: str) -> None:
    page, mark = _PAGE_OF_MARK.get(name.removesuffix(_AVX2), README), f"<!-- {name} -->\n"
    pages[page], count = re.subn(mark + old, lambda _: mark + new, pages[page])
    if not count:
        raise ValueError(f"{page} has no {mark.strip()} mark")


def _cpu_runs(paths: list[Path]) -> list[_Run]:
    """The native files as one run, and those that were held to AVX2 as another."""
    runs: dict[bool, _Run] = {}
    for path in paths:
        record = json.loads(path.read_text())
        if "machine" not in record:
            raise ValueError(f"{path} does not say which machine ran it")
        if suite := next((name for name in record["suites"] if name.startswith("gpu_")), None):
            raise ValueError(f"{path} does not say which GPU ran {suite}: use make check-gpu")
        machine = record["machine"]
        run = runs.setdefault(machine["is_held_to_avx2"], _Run(machine, {}))
        if machine != run.machine:
            both = " and ".join(map(machines.details, (run.machine, machine)))
            raise ValueError(f"the files must be from one machine, not {both}")
        for suite, rows in record["suites"].items():
            run.suites.setdefault(suite, []).extend(Result(**row) for row in rows)
    return [_Run(run.machine, _whole_suites(run)) for run in runs.values()]


def _whole_suites(run: _Run) -> dict[str, list[Result]]:
    """Each case's last result. A table of only some cases could leave out the worst."""
    suites = {}
    for suite, results in run.suites.items():
        latest, names = {result.name: result for result in results}, _case_names(suite)
        if run.machine["is_held_to_avx2"] and suite not in _AVX2_SUITES:
            print(f"{suite} is left out: it has no table for AVX2")
        elif missing := [name for name in names if name not in latest]:
            print(f"{suite} is left out: no result for {missing[0]!r} ({len(missing)} in all)")
        else:
            suites[suite] = [latest[name] for name in names]
    return suites


def _case_names(suite: str) -> list[str]:
    return [case.name for case in importlib.import_module(f"benchmarks.suites.{suite}").cases()]


def _write_cpu_run(pages: dict[str, str], run: _Run) -> None:
    on_avx2 = run.machine["is_held_to_avx2"]
    suffix = _AVX2 * on_avx2
    for suite, results in run.suites.items():
        in_manual = suite in _MANUAL_SUITES
        table = tables.times(suite, results, with_targets=not in_manual, on_avx2=on_avx2)
        _replace_table(pages, suite + suffix, table)
        if in_manual:
            _replace_table(pages, f"{suite} targets{suffix}", tables.targets(suite, results))
    _replace_section(pages, f"machines{suffix}", _machines(pages[MANUAL], f"machines{suffix}", run))
    if missing := [suite for suite in PEER_SUITES if suite not in run.suites]:
        print(f"The summary{suffix} in {FRONT} is unchanged: it needs {', '.join(missing)}")
    else:
        summary = tables.summary(run.machine, {suite: run.suites[suite] for suite in PEER_SUITES})
        _replace_section(pages, f"summary{suffix}", summary)


def _machines(manual: str, mark: str, run: _Run) -> str:
    """A line for each machine, with its suites. Those that were not run again keep theirs."""
    section = manual.partition(f"<!-- {mark} -->")[2].partition(f"<!-- /{mark} -->")[0]
    by_suite = {
        suite: details
        for names, details in re.findall(r"^- (.*?): (.*)\.$", section, re.MULTILINE)
        for suite in re.findall(r"\w+", names)
    } | dict.fromkeys(run.suites, machines.details(run.machine))
    names: dict[str, list[str]] = {}
    for suite, details in sorted(by_suite.items()):
        names.setdefault(details, []).append(f"`{suite}`")
    return "".join(f"- {', '.join(names[details])}: {details}.\n" for details in names) + "\n"


def _gpu_sections(paths: list[Path]) -> dict[str, str]:
    """The text for each mark: a table for each suite that was timed, and one of all the parts."""
    by_part = {}
    for path in paths:
        record = Record.read(path)
        if record.machine["gpu"] is None:
            raise ValueError(f"{path} is from a rehearsal, not from a GPU")
        if record.match:
            raise ValueError(f"{path} has only the names with {record.match!r}, not a whole part")
        by_part[record.part] = record
    if not by_part:
        return {}
    records = [by_part[part] for part in PARTS if part in by_part]
    caption, *others = sorted({_caption(record.machine) for record in records})
    if others:
        raise ValueError(f"the parts must be from one machine, not {caption} and {others[0]}")
    suites: dict[str, list[Result]] = {}
    for entry in (entry for record in records for entry in record.entries if "result" in entry):
        suites.setdefault(entry["suite"], []).append(Result(**entry["result"]))
    by_mark = {
        suite: tables.times(suite, results, with_targets=suite not in _MANUAL_SUITES)
        for suite, results in suites.items()
    }
    by_mark["gpu_parts"] = _parts_table(by_part)
    return {name: f"On {caption}.\n\n{table}\n" for name, table in by_mark.items()}


def _caption(machine: dict[str, Any]) -> str:
    packages = ", ".join(f"{name} {version}" for name, version in machine["packages"].items())
    return f"one {machine['gpu']} (a driver for {machine['driver']}, {packages})"


def _parts_table(by_part: dict[str, Record]) -> str:
    lines = ["| Part | Status | Tests or cases |", "|---|---|---|"]
    for part in PARTS:
        record = by_part.get(part)
        status, counts = (record.status, record.counts()) if record else ("not run", "")
        lines.append(f"| `{part}` | {status} | {counts} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main()
