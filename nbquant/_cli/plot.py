"""The picture of a report: error against size, and error by layer."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

try:
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
except ImportError:
    raise ImportError("--plot needs the plot extra: pip install 'nbquant[plot]'") from None

from nbquant._base.printable import one_line
from nbquant.checkpoint._report import Measurement, Row, coverage, totals

_MARKERS = "osD^v"
_MOST_LABELS = 16
_LONGEST_LABEL = 80
_LONGEST_TITLE = 120
#: A name is neither mathtext nor TeX, whatever the user's matplotlibrc says.
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def check_destination(path: Path) -> None:
    """Fails before the measuring rather than after it."""
    suffixes = [f".{name}" for name in FigureCanvasBase.get_supported_filetypes()]
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"the plot {path} must end in one of {', '.join(suffixes)}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder of the plot {path} does not exist")


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    figure.suptitle(name_in_plot(title, _LONGEST_TITLE, path), **_AS_TEXT)
    by_size, by_layer = figure.subplots(1, 2, width_ratios=(1, 2), sharey=True)
    # Biases and norms are never quantized in practice, and would hide the layers.
    layers = [row for row in rows if len(row.tensor.shape) > 1] or rows
    for index, (scheme, total) in enumerate(totals(rows).items()):
        color, marker = colormaps["tab10"](index % 10), _MARKERS[(index + index // 10) % 5]
        point = total.bits_per_value, _error(total)
        label = f"{scheme} ({note})" if (note := coverage(total, rows)) else scheme
        by_size.plot(*point, marker, color=color, label=label, fillstyle="none", ms=9, mew=1.6)
        errors = [_error(row.outcomes[scheme]) for row in layers]
        by_layer.plot(errors, color=color, marker=marker, markersize=2.5, linewidth=0.7)
    by_size.set(title="Error against size", xlabel="bits per value, scales included")
    by_size.set_ylabel("RMS error, relative to the RMS value")
    by_size.margins(x=0.1)
    by_layer.set_title("Error by layer")
    _label_layers(by_layer, [row.tensor.name.removesuffix(".weight") for row in layers], path)
    _label_errors(by_size)
    for axes in (by_size, by_layer):
        axes.grid(alpha=0.3)
    figure.legend(handles=by_size.lines, loc="outside right upper")
    figure.savefig(path, dpi=130)


def name_in_plot(name: str, longest: int, path: Path) -> str:
    """A PGF file is TeX, in which some of a name's characters would be code."""
    text = one_line(name, longest)
    return re.sub(r"[\\{}$&#^~%]", "?", text) if path.suffix.lower() == ".pgf" else text


def _error(outcome: Measurement | str) -> float:
    """NaN, which leaves a gap, where there is no error to put on a logarithmic axis."""
    if isinstance(outcome, str) or not math.isfinite(outcome.distortion.snr_db):
        return math.nan
    return 10 ** (-outcome.distortion.snr_db / 20)


def _label_layers(axes: Axes, names: Sequence[str], path: Path) -> None:
    step = math.ceil(len(names) / _MOST_LABELS)
    labels = [name_in_plot(name, _LONGEST_LABEL, path) for name in names[::step]]
    axes.set_xticks(range(0, len(names), step), labels, ha="right", **_AS_TEXT)
    axes.tick_params("x", labelrotation=35, labelsize=8)


def _label_errors(axes: Axes) -> None:
    lowest, highest = axes.dataLim.intervaly
    if not 0 < lowest <= highest < math.inf:
        return
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if highest < 1e3 * lowest else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda error, _: f"{100 * error:.3g}%"))
    axes.yaxis.set_minor_formatter(NullFormatter())
