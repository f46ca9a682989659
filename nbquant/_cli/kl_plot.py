"""The picture of an evaluation: KL against size."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from nbquant._cli.plot import AS_TEXT, LONGEST_TITLE, label_logarithms, name_in_plot, style_of

_LONGEST_LABEL = 40
#: Where a label may go, best first: its offset in points, and its side that faces the point.
_SPOTS = [
    ((x * 7, y), "left" if x > 0 else "right") for y in (4, -11, 15, -22, 26, -33) for x in (1, -1)
]


class Point(NamedTuple):
    label: str
    series: str
    bytes: int
    kl: float
    standard_error: float = math.nan


def draw_points(points: Sequence[Point], title: str, path: Path, *, joined: bool = False) -> None:
    """Points of a series share a colour, and if `joined` a line. All names stay text.

    A KL that a logarithmic axis cannot show, such as 0, is named below the axes.
    """
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    axes.set_title(name_in_plot(title, LONGEST_TITLE, path), wrap=False, **AS_TEXT)
    shown = sorted((p for p in points if 0 < p.kl < math.inf), key=lambda point: point.bytes)
    unit, scale = ("GB", 1e9) if any(point.bytes >= 2e9 for point in shown) else ("MB", 1e6)
    names = list(dict.fromkeys(point.series for point in points if point in shown))
    handles = []
    for index, series in enumerate(names):
        own = [(p.bytes / scale, p.kl, p.standard_error) for p in shown if p.series == series]
        sizes, kls, errors = zip(*own, strict=True)
        color, marker = style_of(index)
        line = "-" if joined else "none"
        bars = axes.errorbar(sizes, kls, errors, color=color, marker=marker, ls=line, lw=1.2)
        handles.append(bars.lines[0])
    axes.set(xlabel=f"size ({unit})", ylabel="KL divergence from the source (nats)")
    axes.margins(x=0.15, y=0.1)
    axes.grid(alpha=0.3)
    if shown:
        label_logarithms(axes, lambda kl: f"{kl:.6g}")
        # Labels are set afterwards, since a legend leaves out those that begin with "_".
        legend = figure.legend(handles, ["series"] * len(names), loc="outside right upper")
        for text, series in zip(legend.get_texts(), names, strict=True):
            text.set(text=name_in_plot(series, _LONGEST_LABEL, path), **AS_TEXT)
    if others := [f"{p.label} (KL {p.kl:g})" for p in points if not 0 < p.kl < math.inf]:
        note = name_in_plot(f"Not shown: {', '.join(others)}", LONGEST_TITLE, path)
        figure.supxlabel(note, fontsize=9, **AS_TEXT)
    figure.draw_without_rendering()
    centres = [axes.transData.transform((point.bytes / scale, point.kl)) for point in shown]
    taken = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in centres]
    for point in shown:
        label = name_in_plot(point.label, _LONGEST_LABEL, path)
        color, _ = style_of(names.index(point.series))
        taken.append(_label(axes, label, (point.bytes / scale, point.kl), color, taken))
    figure.savefig(path, dpi=130)


def _label(
    axes: Axes, label: str, place: tuple[float, float], color: Any, taken: Sequence[Bbox]
) -> Bbox:
    """Takes the first spot inside the axes that covers the least of what is `taken`, or drawn."""
    text = axes.annotate(label, place, (0, 0), textcoords="offset points", size=8, **AS_TEXT)
    text.set(color=color, in_layout=False)
    joins = (line for line in axes.lines if line.get_linestyle() != "None")
    paths = [line.get_path().transformed(axes.transData) for line in joins]
    clashes = []
    for offset, side in _SPOTS:
        text.set(position=offset, horizontalalignment=side)
        box = text.get_window_extent()
        is_inside = axes.bbox.contains(*box.min) and axes.bbox.contains(*box.max)
        crossings = sum(path.intersects_bbox(box, filled=False) for path in paths)
        clashes.append((box.count_overlaps(taken) + (not is_inside), crossings))
    offset, side = _SPOTS[clashes.index(min(clashes))]
    text.set(position=offset, horizontalalignment=side)
    return text.get_window_extent()
