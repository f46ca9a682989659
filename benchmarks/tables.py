"""Results as Markdown."""

import statistics
from typing import Any

from benchmarks import avx2
from benchmarks import machine as machines
from benchmarks.harness import Result
from benchmarks.suites import time_unit


def ratio_text(number: float) -> str:
    return f"{number:.{0 if number >= 10 else 1 if number >= 3 else 2}f}x"


def times(suite: str, results: list[Result], *, with_targets: bool, on_avx2: bool = False) -> str:
    """Bold marks a missed target, or in a table without targets, a loss."""
    unit, per_second = time_unit(suite)
    rows = [
        ("Case", unit, "Beside", f"Its {unit}", "Ratio", "Target"),
        ("---", "--:", "---", "--:", "--:", "--:"),
    ]
    for result in results:
        peer = result.fastest_peer
        ours, theirs = (_figure(per_second * result.seconds[name]) for name in ("nbquant", peer))
        # To be slower than another of our own functions is no loss.
        by_target = with_targets or peer.startswith("nq.")
        is_low = result.ratio < result.target if by_target else round(result.ratio, 2) < 1
        ratio = _bold_if(is_low, ratio_text(result.ratio))
        label = _peer_label(peer, on_avx2)
        rows.append((result.name, ours, label, theirs, ratio, f"{result.target:g}x"))
    header, rule, *body = (f"| {' | '.join(row if with_targets else row[:-1])} |\n" for row in rows)
    return "".join([header, rule.replace(" ", ""), *body])


def targets(suite: str, results: list[Result]) -> str:
    """The cases that share each target. Bold marks those that miss it."""
    names: dict[float, list[str]] = {}
    for result in results:
        entries = [(result.target, result.ratio, result.name)]
        for peer, target in result.peer_targets.items():
            entries.append((target, result.ratios[peer], f"{result.name}, beside {peer}"))
        for target, ratio, name in entries:
            names.setdefault(target, []).append(_bold_if(ratio < target, name))
    rows = (f"| {target:.3g}x | {'; '.join(names[target])} |\n" for target in sorted(names))
    return f"| Target | Cases of `{suite}` |\n|--:|---|\n{''.join(rows)}"


def summary(machine: dict[str, Any], suites: dict[str, list[Result]]) -> str:
    """The geometric mean and the worst of the rows that are beside another library."""
    rows = [(suite, row) for suite, results in suites.items() for row in results if row.is_checked]
    mean = statistics.geometric_mean(row.ratio for _, row in rows)
    losses = sum(round(row.ratio, 2) < 1 for _, row in rows)
    suite, worst = min(rows, key=lambda pair: pair[1].ratio)
    name = f"a small call, {worst.name}" if suite == "small" else worst.name
    peer = _peer_label(worst.fastest_peer, machine["is_held_to_avx2"])
    return (
        f"On {machines.summary(machine)}: beside the fastest peer in each of {len(rows)} cases,\n"
        f"the geometric mean is **{ratio_text(mean)}**, and nbquant is slower in {losses}.\n"
        f"The worst is **{ratio_text(worst.ratio)}** ({name}, beside {peer}).\n\n"
    )


def _peer_label(peer: str, on_avx2: bool) -> str:
    return f"{peer}, not held" if on_avx2 and peer in avx2.NOT_HELD else peer


def _figure(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _bold_if(is_bold: bool, text: str) -> str:
    return f"**{text}**" if is_bold else text
