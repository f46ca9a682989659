"""A report as text: the totals, and then the worst layers or every tensor."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from nbquant._base.printable import printable
from nbquant._cli.common import table
from nbquant.checkpoint._report import (
    Measurement,
    Row,
    coverage,
    layers_among,
    median_snr_db,
    totals,
    why_unmeasured,
    worst_layers,
)
from nbquant.checkpoint._tensor import Tensor

Detail: TypeAlias = Literal["totals", "worst", "full"]

_HEADINGS = ("scheme", "bits/value", "SNR (dB)", "max error", "Gvalues/s", "")
#: So few tensors are shown in full without being asked.
_FEW_TENSORS = 5


def as_table(rows: Sequence[Row], others: Sequence[Tensor], detail: Detail) -> str:
    """`others` are the tensors that are not floats."""
    if detail == "worst" and len(rows) <= _FEW_TENSORS:
        detail = "full"
    cells: list[Sequence[str]] = [_HEADINGS]
    if detail != "full" or len(rows) > 1:
        cells += [[""], [_totals_title(rows)], *_totals(rows)]
    if detail == "full":
        cells += _each_tensor(rows, others)
    lines = table(cells)
    if detail == "worst":
        lines += [*_worst(rows), *_skipped(rows, others), "", "--full lists every tensor."]
    return "\n".join(lines)


def _totals_title(rows: Sequence[Row]) -> str:
    values = sum(row.tensor.size for row in rows)
    return f"Total of {_count(len(rows), 'float tensor')}, {_count(values, 'value')}"


def _totals(rows: Sequence[Row]) -> list[list[str]]:
    sums = totals(rows)
    return [
        _cells(scheme, sums[scheme], coverage(sums[scheme], rows))
        if scheme in sums
        else _cells(scheme, "it holds no tensor")
        for scheme in rows[0].outcomes
    ]


def _each_tensor(rows: Sequence[Row], others: Sequence[Tensor]) -> Iterator[list[str]]:
    for row in rows:
        yield from ([""], [f"{row.tensor.name}  {row.tensor.dtype} {list(row.tensor.shape)}"])
        yield from (_cells(scheme, outcome) for scheme, outcome in row.outcomes.items())
    if others:
        yield [""]
        yield from ([f"{tensor.name}  skipped: {why_unmeasured(tensor)}"] for tensor in others)


def _cells(scheme: str, outcome: Measurement | str, note: str = "") -> list[str]:
    if isinstance(outcome, str):
        return [f"  {scheme}", f"skipped: {outcome}"]
    return [
        f"  {scheme}",
        f"{outcome.bits_per_value:.2f}",
        _snr(outcome.distortion.snr_db),
        f"{outcome.distortion.max_error:.2e}",
        f"{outcome.values_per_second / 1e9:.2f}",
        note,
    ]


def _worst(rows: Sequence[Row]) -> list[str]:
    layers = layers_among(rows)
    worst = worst_layers(layers)
    if not worst:
        return []
    title = f"SNR (dB) of the worst {len(worst)} of {_count(len(layers), 'layer')}"
    schemes = list(rows[0].outcomes)
    lines = [
        [title, *schemes, "stands out in"],
        *([f"  {row.tensor.name}", *map(_snr, map(row.snr_db, schemes)), s] for row, s in worst),
        ["The median layer", *(_snr(median_snr_db(layers, s)) for s in schemes), ""],
    ]
    return ["", *table(lines if schemes[1:] else [line[:-1] for line in lines])]


def _skipped(rows: Sequence[Row], others: Sequence[Tensor]) -> list[str]:
    """A line for each set of schemes that skipped the same tensors, with one example."""
    everyone = tuple(rows[0].outcomes)
    examples: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for row in rows:
        reasons = {name: why for name, why in row.outcomes.items() if isinstance(why, str)}
        if reasons:
            examples[tuple(reasons)].append(f"{row.tensor.name}: {next(iter(reasons.values()))}")
    for tensor in others:
        examples[everyone].append(f"{tensor.name}: {why_unmeasured(tensor)}")
    lines = [
        f"Skipped by {'every scheme' if schemes == everyone else ', '.join(schemes)}: "
        f"{_count(len(found), 'tensor')}, {'such as' if found[1:] else 'namely'} {found[0]}"
        for schemes, found in examples.items()
    ]
    return ["", *map(printable, lines)] if lines else []


def _snr(decibels: float) -> str:
    return "-" if math.isnan(decibels) else f"{decibels:.1f}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
