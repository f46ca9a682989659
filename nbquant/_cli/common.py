"""The options and the output that the commands share."""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nbquant._base.printable import printable
from nbquant.checkpoint._text import DEFAULT_LENGTH


class Once(argparse.Action):
    """Stores one value. Of several the last counts, and `overruled` gets a warning."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None
    ) -> None:
        given = vars(namespace).setdefault("given", {})
        if given.setdefault(self.dest, value) != value:
            warning = f"{self.option_strings[-1]} takes one value, so the last one is used"
            vars(namespace).setdefault("overruled", []).append(warning)
        setattr(namespace, self.dest, value)


def add_scheme_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--group-size",
        action=Once,
        type=lambda text: int(text) if text.isdecimal() else text,
        metavar="N",
        help="values per scale, 'channel', or '128x128' for tiles (default: 'channel' from 8 bits "
        "up, else the largest of 128, 64 and 32 that fits the model)",
    )
    parser.add_argument("--asymmetric", action="store_true", help="give integers zero points")
    parser.add_argument(
        "--clip-search",
        action="store_true",
        help="search each block's clipping range for the least squared error (slower)",
    )
    parser.add_argument(
        "--ignore",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="modules to pass over: lm_head, 'layers.0', '*.mlp.*' or 're:REGEX'",
    )


def add_sample_options(parser: argparse.ArgumentParser, default_samples: str = "16") -> None:
    """Both are None unless given. `default_samples` is only for the help."""
    parser.add_argument(
        "--samples",
        action=Once,
        type=int,
        metavar="N",
        help=f"how many samples to take from the start of the text (default: {default_samples}, "
        "or as many as it has)",
    )
    parser.add_argument(
        "--sample-length",
        action=Once,
        type=int,
        metavar="N",
        help=f"tokens in each sample (default: {DEFAULT_LENGTH}, or the model's context if less)",
    )


def add_output_options(parser: argparse.ArgumentParser, drawn: str) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help=f"draw {drawn} in a .png, .svg or .pdf file"
    )


def swallowed_by_ignore(patterns: Sequence[str], positionals: str) -> str:
    return (
        f"--ignore took {', '.join(map(repr, patterns))} as patterns: "
        f"put {positionals} before --ignore, or end the patterns with --"
    )


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `show(done, total)`, which draws only on a terminal, and from its first call on."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(description)

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield show
    finally:
        bar.stop()


def json_number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def size_text(count: int) -> str:
    if count >= 10**9:
        return f"{count / 10**9:.2f} GB"
    return f"{count / 10**6:.1f} MB" if count >= 10**6 else f"{count / 10**3:.1f} kB"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines of aligned columns, never wrapped or cut. A row with fewer cells is left as it is."""
    rows = [[printable(cell) for cell in row] for row in rows]
    full_rows = [row for row in rows if len(row) == len(rows[0])]
    widths = [max(map(len, column)) for column in zip(*full_rows, strict=True)]

    def aligned(row: Sequence[str]) -> list[str]:
        if len(row) < len(widths):
            return [row[0].ljust(widths[0]), *row[1:]]
        return [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]

    return ["   ".join(aligned(row)).rstrip() for row in rows]
