"""What `nbquant compress` prints."""

import re
import shlex

from nbquant._base.printable import printable
from nbquant._cli.common import size_text, table
from nbquant.checkpoint import Summary

_WORST_LAYERS = 5


def describe(summary: Summary, out: str) -> str:
    before, after = summary.bytes_before, summary.bytes_after
    reasons = set(summary.kept.values())
    storages = [part for part in summary.parts if part not in reasons]
    schemes = (
        f"{len(storages)} schemes" if summary.options and storages[1:] else "; ".join(storages)
    )
    lines = [
        f"Compressed {len(summary.snr_db)} layers ({schemes}) into {out}",
        f"{size_text(before)} -> {size_text(after)} ({after / before:.0%}), "
        f"{summary.bits_per_weight:.2f} bits per weight, in {summary.seconds:.1f} s",
        "",
        *(
            _of_calibration(summary, *summary.calibration)
            if summary.calibration
            else _worst(summary)
        ),
        "",
        *_where_the_bytes_went(summary, storages),
        "",
        *_runtimes(summary),
        *([f"{summary.advice}."] if summary.advice else []),
    ]
    return "\n".join(map(printable, lines))


def _worst(summary: Summary) -> list[str]:
    worst = sorted(summary.snr_db.items(), key=lambda layer: layer[1])[:_WORST_LAYERS]
    rows = [[f"  {module}", f"{snr_db:.1f} dB"] for module, snr_db in worst]
    return ["Worst layers, by signal-to-noise ratio:", *table(rows)]


def _of_calibration(summary: Summary, samples: int, length: int) -> list[str]:
    """It gives up the weights' own ratio of signal to noise, so that ranks nothing."""
    lines = [
        f"Calibrated on {samples:,} x {length:,} tokens. `nbquant evaluate` scores the result."
    ]
    if summary.expected_kl is None:
        return lines
    pairs = zip(summary.options[::2], summary.options[1::2], strict=True)
    *options, last = (f"  {shlex.join(pair)}" for pair in pairs)
    title = f"For an expected KL of {summary.expected_kl:.2g}, these options stand for --size:"
    return [*lines, title, *(f"{option} \\" for option in options), last]


def _where_the_bytes_went(summary: Summary, storages: list[str]) -> list[str]:
    total = sum(size for _, _, size in summary.parts.values())
    largest_first = sorted(summary.parts, key=lambda part: -summary.parts[part][2])
    kept = [part for part in largest_first if part not in storages]

    def row(part: str) -> list[str]:
        tensors, values, size = summary.parts[part]
        bits = f"{8 * size / values:.2f}" if values else "-"
        return [f"  {part}", f"{tensors:,}", size_text(size), f"{size / total:.1%}", bits]

    lines = table(
        [
            ["Compressed:", "tensors", "size", "share", "bits/weight"],
            *(row(part) for part in largest_first if part in storages),
            *([["Left as they are:"]] if kept else []),
            *map(row, kept),
        ]
    )
    examples = [""] * (len(lines) - len(kept)) + [_example(summary, reason) for reason in kept]
    return [f"{line}   {example}".rstrip() for line, example in zip(lines, examples, strict=True)]


def _example(summary: Summary, reason: str) -> str:
    """Names that differ only in their numbers count as one."""
    names = [name for name, why in summary.kept.items() if why == reason]
    kinds = list(dict.fromkeys(re.sub(r"\b[0-9]+\b", "*", name) for name in names))
    return names[0] if len(names) == 1 else kinds[0] + ", ..." * (len(kinds) > 1)


def _runtimes(summary: Summary) -> list[str]:
    *others, last = summary.loads_in or ["no runtime that was checked"]
    lines = [f"Loads in {', '.join(others)}{' and ' * bool(others)}{last}."]
    for runtime, caveat in summary.caveats.items():
        lines.append(f"  {'In' if runtime in summary.loads_in else 'Not in'} {runtime}: {caveat}.")
    return lines + [f"  Not checked in {runtime}." for runtime in summary.unchecked_in]
