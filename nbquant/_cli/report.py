"""Measure the size, error and speed of quantization schemes on each tensor."""

import argparse
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbquant._cli.common import add_scheme_options, progress_bar, swallowed_by_ignore, table
from nbquant.checkpoint._modules import is_ignored_by
from nbquant.checkpoint._report import (
    KNOWN_NAMES,
    Measurement,
    Row,
    coverage,
    measure,
    sample_tensors,
    totals,
)
from nbquant.checkpoint._schemes import Options
from nbquant.checkpoint._selection import warn_of_idle_patterns
from nbquant.checkpoint._source import open_source
from nbquant.checkpoint._tensor import Tensor

_DEFAULT_SCHEMES = ("int8", "fp8", "mxfp8", "int4", "nf4", "nvfp4", "mxfp4")
_HEADINGS = ("scheme", "bits/value", "SNR (dB)", "max error", "Gvalues/s", "")
_MOST_REASONS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="a .safetensors, .npy or .npz file, a model folder or a Hugging Face model name "
        "(default: built-in data)",
    )
    parser.add_argument(
        "-s",
        "--scheme",
        action="extend",
        type=lambda names: [name.strip().lower() for name in names.split(",")],
        metavar="NAME[,NAME...]",
        help=f"{KNOWN_NAMES} (default: {','.join(_DEFAULT_SCHEMES)})",
    )
    add_scheme_options(parser)
    parser.add_argument("--totals", action="store_true", help="leave out the single tensors")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw error against size, and by layer, in a .png, .svg or .pdf file",
    )


def run(arguments: argparse.Namespace) -> None:
    options = Options(arguments.group_size, arguments.asymmetric, arguments.clip_search)
    if arguments.plot:
        from nbquant._cli import plot

        plot.check_destination(arguments.plot)
    tensors, skipped = _select(arguments.source, arguments.ignore)
    rows, done, total = [], 0, sum(tensor.size for tensor in tensors)
    with progress_bar("Measuring") as show:
        show(done, total)
        for row in measure(tensors, arguments.scheme or _DEFAULT_SCHEMES, options):
            rows.append(row)
            show(done := done + row.tensor.size, total)
    if not totals(rows):
        reasons = dict.fromkeys(str(reason) for row in rows for reason in row.outcomes.values())
        raise ValueError(f"every tensor was skipped: {'; '.join(list(reasons)[:_MOST_REASONS])}")
    format = _as_json if arguments.json else _as_table
    print(format(rows, [] if arguments.totals else skipped, arguments.totals))
    if arguments.plot:
        plot.draw(rows, arguments.source or "Built-in data", arguments.plot)


def _select(source: str | None, ignore: Sequence[str]) -> tuple[list[Tensor], list[Tensor]]:
    """What is not ignored: the float tensors, and the others."""

    def is_ignored(name: str) -> bool:
        return any(is_ignored_by(name, pattern) for pattern in ignore)

    if source is None and any(map(_looks_like_a_source, ignore[1:])):
        raise ValueError(swallowed_by_ignore(ignore, "SOURCE"))
    found = sample_tensors() if source is None else open_source(source, is_ignored).tensors
    warn_of_idle_patterns(found, ignore)
    wanted = [tensor for tensor in found if not is_ignored(tensor.name)]
    floats, others = [t for t in wanted if t.is_float], [t for t in wanted if not t.is_float]
    if not floats:
        examples = ", ".join(f"{t.name} ({t.dtype})" for t in others[:_MOST_REASONS])
        raise ValueError(
            f"{source or 'the built-in data'} has no float16, bfloat16, float32 or float64 tensor"
            + (" that is not ignored" if ignore else "")
            + (f", only others such as {examples}" if others else "")
        )
    return floats, others


def _why_skipped(tensor: Tensor) -> str:
    return f"it is not a float tensor ({tensor.dtype})"


def _looks_like_a_source(pattern: str) -> bool:
    return not pattern.startswith("re:") and ("/" in pattern or os.path.exists(pattern))


def _as_table(rows: Sequence[Row], skipped: Sequence[Tensor], only_totals: bool) -> str:
    sections = [
        (
            f"{row.tensor.name}  {row.tensor.dtype} {list(row.tensor.shape)}",
            [_cells(*item) for item in row.outcomes.items()],
        )
        for row in ([] if only_totals else rows)
    ]
    if len(sections) != 1:
        sums = totals(rows)
        lines = [
            _cells(scheme, sums[scheme], coverage(sums[scheme], rows))
            if scheme in sums
            else _cells(scheme, "it holds no tensor")
            for scheme in rows[0].outcomes
        ]
        # After so many lines, the first headings have scrolled away.
        sections.append(("All tensors", [list(_HEADINGS)] * (len(sections) > 3) + lines))
    cells: list[Sequence[str]] = [_HEADINGS]
    if skipped:
        cells += [[""], *([f"{t.name}  skipped: {_why_skipped(t)}"] for t in skipped)]
    for title, lines in sections:
        cells += [[""], [title], *lines]
    return "\n".join(table(cells))


def _cells(scheme: str, outcome: Measurement | str, note: str = "") -> list[str]:
    if isinstance(outcome, str):
        return [f"  {scheme}", f"skipped: {outcome}"]
    return [
        f"  {scheme}",
        f"{outcome.bits_per_value:.2f}",
        f"{outcome.distortion.snr_db:.1f}",
        f"{outcome.distortion.max_error:.2e}",
        f"{outcome.values_per_second / 1e9:.2f}",
        note,
    ]


def _as_json(rows: Sequence[Row], skipped: Sequence[Tensor], only_totals: bool) -> str:
    tensors = [
        {"tensor": tensor.name, "dtype": tensor.dtype, "shape": tensor.shape, **_fields(*item)}
        for row in ([] if only_totals else rows)
        for tensor in [row.tensor]
        for item in row.outcomes.items()
    ]
    schemes = [
        _fields(scheme, total)
        | {"tensors": total.tensors, "tensors_skipped": len(rows) - total.tensors}
        for scheme, total in totals(rows).items()
    ]
    others = [{"tensor": tensor.name, "skipped": _why_skipped(tensor)} for tensor in skipped]
    content = {"tensors": tensors, "skipped": others, "totals": schemes}
    return json.dumps(content, indent=1, allow_nan=False)


def _fields(scheme: str, outcome: Measurement | str) -> dict[str, Any]:
    if isinstance(outcome, str):
        return {"scheme": scheme, "skipped": outcome}
    figures = {
        "values": outcome.values,
        "bits_per_value": outcome.bits_per_value,
        "snr_db": outcome.distortion.snr_db,
        "max_error": outcome.distortion.max_error,
        "values_per_second": outcome.values_per_second,
    }
    return {"scheme": scheme} | {k: v if math.isfinite(v) else None for k, v in figures.items()}
