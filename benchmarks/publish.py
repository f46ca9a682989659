"""`python -m benchmarks.publish FILE...` rewrites the manual's tables and draws its chart.

A `.json` file is from `python -m benchmarks --json`. Each suite's table replaces the one below its
`<!-- suite -->` mark. A `.jsonl` file is a part of `benchmarks.cuda.check`, whose tables go between
`<!-- name -->` and `<!-- /name -->`, each under the name of its GPU. A case or a part that is in
several files is taken from the last.

The comparisons with peers are in docs/performance.md. Their targets, and all the other suites, are
in benchmarks/README.md.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from benchmarks.cuda.parts import PARTS
from benchmarks.cuda.records import Record
from benchmarks.harness import Result

ROOT = Path(__file__).parent.parent
MANUAL, README = "docs/performance.md", "benchmarks/README.md"
_MANUAL_SUITES = ("affine", "formats", "layers", "frameworks", "fusion", "startup", "gpu_peers")
_TABLE = r"(\|.*\n)*"
_CHARTED_SUITES = ("affine", "formats")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="FILE")
    paths = parser.parse_args(arguments).results
    pages = {name: (ROOT / name).read_text() for name in (MANUAL, README)}
    try:
        suites = _cpu_suites([path for path in paths if path.suffix != ".jsonl"])
        for suite, results in suites.items():
            _replace(pages, suite, _TABLE, _table(suite, results))
            if suite in _MANUAL_SUITES:
                _replace(pages, f"{suite} targets", _TABLE, _targets_table(suite, results))
        for name, text in _gpu_sections([p for p in paths if p.suffix == ".jsonl"]).items():
            _replace(pages, name, rf"(?s:.*?)(?=<!-- /{name} -->)", text)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for name, text in pages.items():
        (ROOT / name).write_text(text)
    if all(suite in suites for suite in _CHARTED_SUITES):
        _draw([result for suite in _CHARTED_SUITES for result in suites[suite]])


def _replace(pages: dict[str, str], name: str, old: str, new: str) -> None:
    page, mark = MANUAL if name in _MANUAL_SUITES else README, f"<!-- {name} -->\n"
    pages[page], count = re.subn(mark + old, lambda _: mark + new, pages[page])
    if not count:
        raise ValueError(f"{page} has no {mark.strip()} mark")


def _cpu_suites(paths: list[Path]) -> dict[str, list[Result]]:
    latest: dict[str, dict[str, Result]] = {}
    for path in paths:
        for suite, rows in json.loads(path.read_text()).items():
            if suite.startswith("gpu_"):
                raise ValueError(f"{path} does not say which GPU ran {suite}: use make check-gpu")
            latest.setdefault(suite, {}).update({row["name"]: Result(**row) for row in rows})
    return {suite: list(by_name.values()) for suite, by_name in latest.items()}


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
    tables = {suite: _table(suite, results) for suite, results in suites.items()}
    tables["gpu_parts"] = _parts_table(by_part)
    return {name: f"On {caption}.\n\n{table}\n" for name, table in tables.items()}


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


def _figure(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _ratio(number: float) -> str:
    return f"{number:.{0 if number >= 10 else 1 if number >= 3 else 2}f}x"


def _bold_if(is_bold: bool, text: str) -> str:
    return f"**{text}**" if is_bold else text


def _table(suite: str, results: list[Result]) -> str:
    """The manual marks losses and leaves out the targets. The other page marks missed targets."""
    in_manual = suite in _MANUAL_SUITES
    rows = [
        ("Case", "ms", "Beside", "Its ms", "Ratio", "Target"),
        ("---", "--:", "---", "--:", "--:", "--:"),
    ]
    for result in results:
        ours, theirs = (_figure(1e3 * result.seconds[n]) for n in ("nbquant", result.fastest_peer))
        is_low = round(result.ratio, 2) < 1 if in_manual else result.ratio < result.target
        ratio = _bold_if(is_low, _ratio(result.ratio))
        rows.append((result.name, ours, result.fastest_peer, theirs, ratio, f"{result.target:g}x"))
    header, rule, *body = (f"| {' | '.join(row[:-1] if in_manual else row)} |\n" for row in rows)
    return "".join([header, rule.replace(" ", ""), *body])


def _targets_table(suite: str, results: list[Result]) -> str:
    lines = [f"| Target | Cases of `{suite}` |", "|--:|---|"]
    for target in sorted({result.target for result in results}):
        names = [_bold_if(r.ratio < target, r.name) for r in results if r.target == target]
        lines.append(f"| {target:g}x | {'; '.join(names)} |")
    return "\n".join(lines) + "\n"


def _draw(results: list[Result]) -> None:
    from matplotlib.figure import Figure

    results = sorted(results, key=lambda result: result.ratio)
    figure = Figure(figsize=(8, 0.24 * len(results) + 0.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [result.name for result in results],
        [result.ratio - 1 for result in results],
        left=1,
        color=["#2a7ab0" if result.ratio >= 1 else "#c8553d" for result in results],
    )
    for bar, result in zip(bars, results, strict=True):
        label = f" {_ratio(result.ratio)} {result.fastest_peer}"
        axes.text(max(result.ratio, 1), bar.get_center()[1], label, va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(min(0.8, 0.9 * results[0].ratio), 6 * results[-1].ratio)
    axes.set_xlabel("times as fast as the fastest peer")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.margins(y=0.01)
    figure.savefig(ROOT / "docs" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
