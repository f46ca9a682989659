"""The picture of a report: error against size, and error by layer."""

import math
import re
import string
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

try:
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
except ImportError:
    raise ImportError("--plot needs the plot extra: pip install 'nbquant[plot]'") from None

from nbquant._base.printable import one_line
from nbquant.checkpoint._families import numberless
from nbquant.checkpoint._report import MOST_WORST, Row, coverage, layers_among, totals, worst_layers

_MARKERS = "osD^v"
#: The room that a letter needs, as a share of the width of the axes.
_LETTER_WIDTH = 0.02
_MOST_LABELS = 40
_LONGEST_LABEL = 80
LONGEST_TITLE = 120
#: A name is neither mathtext nor TeX, whatever the user's matplotlibrc says.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def check_destination(path: Path) -> None:
    """Fails before the measuring rather than after it."""
    suffixes = [f".{name}" for name in FigureCanvasBase.get_supported_filetypes()]
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"the plot {path} must end in one of {', '.join(suffixes)}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder of the plot {path} does not exist")


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(13, 8), layout="constrained")
    figure.suptitle(name_in_plot(title, LONGEST_TITLE, path), **AS_TEXT)
    by_size, by_layer = figure.subplots(1, 2, width_ratios=(1, 3), sharey=True)
    layers = layers_among(rows)
    kinds = _by_kind(layers)
    places = _places(kinds)
    size = 6 if len(layers) <= _MOST_LABELS else 3
    for index, (scheme, total) in enumerate(totals(rows).items()):
        color, marker = style_of(index)
        point = total.bits_per_value, _error(total.distortion.snr_db)
        label = f"{scheme} ({note})" if (note := coverage(total, rows)) else scheme
        by_size.plot(*point, marker, color=color, label=label, fillstyle="none", ms=9, mew=1.6)
        curve = _curve(scheme, kinds, places)
        by_layer.plot(*curve, color=color, marker=marker, markersize=size, linewidth=0.7)
    by_size.set(title="Error against size", xlabel="bits per value, scales included")
    by_size.set_ylabel("RMS error, relative to the RMS value")
    by_size.margins(x=0.1, y=0.15)
    by_size.grid(alpha=0.3)
    order = ": each band runs from the first of a kind to the last"
    by_layer.set_title("Error by layer" + order * (len(kinds) < len(layers)))
    by_layer.margins(y=0.15)
    by_layer.tick_params(labelleft=True)
    by_layer.grid(axis="y", alpha=0.3)
    _label_kinds(by_layer, list(kinds), path)
    _label_peaks(by_layer, layers, places, path)
    _label_errors(by_size)
    figure.legend(handles=by_size.lines, loc="outside right upper")
    figure.savefig(path, dpi=130)


def style_of(index: int) -> tuple[tuple[float, ...], str]:
    """The colour and the marker of a series."""
    return colormaps["tab10"](index % 10), _MARKERS[(index + index // 10) % 5]


def name_in_plot(name: str, longest: int, path: Path) -> str:
    """A PGF file is TeX, in which some of a name's characters would be code."""
    text = one_line(name, longest)
    return re.sub(r"[\\{}$&#^~%]", "?", text) if path.suffix.lower() == ".pgf" else text


def _error(snr_db: float) -> float:
    """NaN, which leaves a gap, where there is no error to put on a logarithmic axis."""
    return 10 ** (-snr_db / 20) if math.isfinite(snr_db) else math.nan


def _by_kind(layers: Sequence[Row]) -> dict[str, list[Row]]:
    """Layers whose names differ only in indices, under a name with `*` for those."""
    kinds: dict[str, list[Row]] = {}
    for row in layers:
        kinds.setdefault(numberless(row.tensor.name, "*"), []).append(row)
    return kinds


def _places(kinds: dict[str, list[Row]]) -> dict[str, float]:
    """Where each layer is drawn. Kinds are one apart, and spread their layers around that."""
    return {
        row.tensor.name: centre + 0.85 * ((index + 0.5) / len(layers) - 0.5)
        for centre, layers in enumerate(kinds.values())
        for index, row in enumerate(layers)
    }


def _curve(
    scheme: str, kinds: dict[str, list[Row]], places: dict[str, float]
) -> tuple[list[float], list[float]]:
    """With a gap after each kind."""
    x: list[float] = []
    y: list[float] = []
    for layers in kinds.values():
        x += [*(places[row.tensor.name] for row in layers), math.nan]
        y += [*(_error(row.snr_db(scheme)) for row in layers), math.nan]
    return x, y


def _label_kinds(axes: Axes, kinds: Sequence[str], path: Path) -> None:
    step = math.ceil(len(kinds) / _MOST_LABELS)
    common = _common_modules(kinds) if kinds[1:] else ""
    names = [kind.removeprefix(common).removesuffix(".weight") for kind in kinds[::step]]
    labels = [name_in_plot(name, _LONGEST_LABEL, path) for name in names]
    slant: dict[str, Any] = {"rotation": 35, "rotation_mode": "anchor", "ha": "right"}
    axes.set_xticks(range(0, len(kinds), step), labels, fontsize=8, **slant, **AS_TEXT)
    axes.set_xlim(-0.5, len(kinds) - 0.5)
    for centre in range(1, len(kinds), 2) if step == 1 else ():
        axes.axvspan(centre - 0.5, centre + 0.5, color="0.5", alpha=0.1, linewidth=0)


def _common_modules(names: Sequence[str]) -> str:
    """What all names begin with, up to a dot. It tells none of them apart."""
    starts = [names[0][: dot.end()] for dot in re.finditer(r"\.", names[0])]
    return max((s for s in starts if all(n.startswith(s) for n in names)), default="")


def _label_peaks(axes: Axes, layers: Sequence[Row], places: dict[str, float], path: Path) -> None:
    """Letters the worst layers along the top, each with a line through all its points."""
    peaks = {string.ascii_uppercase[i]: row for i, (row, _) in enumerate(worst_layers(layers))}
    are_all_named = len(axes.get_xticks()) == len(layers) <= MOST_WORST
    if not peaks or are_all_named:
        return
    left, right = axes.get_xlim()
    x = {letter: places[row.tensor.name] for letter, row in peaks.items()}
    letters = sorted(peaks, key=x.__getitem__)
    spots = _spread([(x[letter] - left) / (right - left) for letter in letters])
    line: dict[str, Any] = {"color": "0.4", "linewidth": 0.6, "linestyle": ":"}
    for letter, spot in zip(letters, spots, strict=True):
        row = peaks[letter]
        errors = [error for scheme in row.outcomes if (error := _error(row.snr_db(scheme))) > 0]
        axes.vlines(x[letter], min(errors), max(errors), **line)
        axes.annotate(
            letter,
            (x[letter], max(errors)),
            (spot, 0.965),
            textcoords="axes fraction",
            arrowprops={"arrowstyle": "-", "relpos": (0.5, 0), **line},
            ha="center",
            weight="bold",
        )
    key = [
        f"{letter}  {name_in_plot(row.tensor.name, _LONGEST_LABEL, path)}"
        for letter, row in peaks.items()
    ]
    blanks = [Patch(visible=False)] * len(key)
    style: dict[str, Any] = {"ncols": 2, "handlelength": 0, "fontsize": 9, "frameon": False}
    legend = axes.figure.legend(blanks, key, loc="outside lower center", **style)
    for text in legend.get_texts():
        text.set(**AS_TEXT)


def _spread(spots: Sequence[float]) -> list[float]:
    """Moves ascending spots a letter's width apart, keeping them between 0 and 1."""
    spread = [0.0]
    for index, spot in enumerate(spots):
        room = 1 - (len(spots) - index) * _LETTER_WIDTH
        spread.append(min(max(spot, spread[-1] + _LETTER_WIDTH), room))
    return spread[1:]


def _label_errors(axes: Axes) -> None:
    drawn = (line.get_ydata() for each in axes.figure.axes for line in each.lines)
    if any(np.isfinite(errors).any() for errors in drawn):
        label_logarithms(axes, lambda error: f"{100 * error:.6g}%")


def label_logarithms(axes: Axes, spell: Callable[[float], str]) -> None:
    """Makes y logarithmic, with several labels however wide or narrow the range is."""
    axes.set_yscale("log")
    lowest, highest = axes.get_ylim()
    if highest < 5 * lowest:
        axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    elif highest < 1e3 * lowest:
        axes.yaxis.set_major_locator(
            LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if highest < 50 * lowest else (1, 2, 5))
        )
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: spell(value)))
    axes.yaxis.set_minor_locator(NullLocator())
