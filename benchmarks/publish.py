"""`python -m benchmarks.publish RESULTS.json...` rewrites the manual's tables and draws its chart.

Each suite's table replaces the one below its `<!-- suite -->` mark in docs/performance.md. A case
that is in several files is taken from the last.
"""

import argparse
import json
import re
from pathlib import Path

from benchmarks.harness import Result

DOCS = Path(__file__).parent.parent / "docs"
_CHARTED_SUITES = ("affine", "formats")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files that --json wrote")
    latest: dict[str, dict[str, Result]] = {}
    for path in parser.parse_args().results:
        for suite, rows in json.loads(path.read_text()).items():
            latest.setdefault(suite, {}).update({row["name"]: Result(**row) for row in rows})
    suites = {suite: list(by_name.values()) for suite, by_name in latest.items()}
    page = (DOCS / "performance.md").read_text()
    for suite, results in suites.items():
        mark = f"<!-- {suite} -->\n"
        if mark not in page:
            parser.error(f"docs/performance.md has no {mark.strip()} mark")
        page = re.sub(rf"{mark}(\|.*\n)*", mark + _table(results), page)
    (DOCS / "performance.md").write_text(page)
    if all(suite in suites for suite in _CHARTED_SUITES):
        _draw([result for suite in _CHARTED_SUITES for result in suites[suite]])


def _figure(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _ratio(number: float) -> str:
    return f"{number:.{0 if number >= 10 else 1 if number >= 3 else 2}f}x"


def _table(results: list[Result]) -> str:
    lines = ["| Case | ms | Beside | Its ms | Ratio | Target |", "|---|--:|---|--:|--:|--:|"]
    for result in results:
        ours, theirs = (_figure(1e3 * result.seconds[n]) for n in ("nbquant", result.fastest_peer))
        ratio = _ratio(result.ratio)
        ratio = ratio if result.ratio >= result.target else f"**{ratio}**"
        cells = (result.name, ours, result.fastest_peer, theirs, ratio, f"{result.target:g}x")
        lines.append(f"| {' | '.join(cells)} |")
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
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
