"""The README's chart of ratios."""

from pathlib import Path

from benchmarks.harness import Result
from benchmarks.tables import ratio_text


def draw(results: list[Result], path: Path) -> None:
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
        label = f" {ratio_text(result.ratio)} {result.fastest_peer}"
        axes.text(max(result.ratio, 1), bar.get_center()[1], label, va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(min(0.8, 0.9 * results[0].ratio), 6 * results[-1].ratio)
    axes.set_xlabel("times as fast as the fastest peer")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.margins(y=0.01)
    figure.savefig(path, dpi=110)
