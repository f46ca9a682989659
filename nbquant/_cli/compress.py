"""Compress a model's Linear layers into a checkpoint that transformers loads."""

import argparse
import re
from collections import Counter

from nbquant._base.printable import printable
from nbquant._cli.common import add_scheme_options, progress_bar, swallowed_by_ignore, table
from nbquant.checkpoint._compress import SHARD_SIZE, Summary, compress
from nbquant.checkpoint._selection import SCHEMES

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_WORST_LAYERS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_argument(
        "source", metavar="SOURCE", help="a model folder or Hugging Face name"
    )
    out = parser.add_argument("out", metavar="OUT", help="the folder to write")
    # `run` reports them missing, since only it can see that --ignore took them.
    source.required = out.required = False
    parser.set_defaults(usage_error=parser.error)
    parser.add_argument(
        "-s",
        "--scheme",
        default="int4",
        metavar="NAME",
        help=f"{', '.join(SCHEMES)} (default: int4)",
    )
    add_scheme_options(parser)
    parser.add_argument(
        "--shard-size",
        type=_byte_count,
        default=SHARD_SIZE,
        metavar="SIZE",
        help=f"the most to put in one file and hold in memory (default: {SHARD_SIZE // 10**6}MB)",
    )
    parser.add_argument(
        "--force", action="store_true", help="replace OUT if it holds a checkpoint and nothing else"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.out is None:
        missing = ["SOURCE", "OUT"] if arguments.source is None else ["OUT"]
        message = f"the following arguments are required: {', '.join(missing)}"
        if len(arguments.ignore) > 1:
            message += f". {swallowed_by_ignore(arguments.ignore, ' and '.join(missing))}"
        arguments.usage_error(message)
    with progress_bar("Compressing") as show:
        summary = compress(
            arguments.source,
            arguments.out,
            arguments.scheme,
            group_size=arguments.group_size,
            asymmetric=arguments.asymmetric,
            clip_search=arguments.clip_search,
            ignore=arguments.ignore,
            shard_size=arguments.shard_size,
            force=arguments.force,
            progress=show,
        )
    print("\n".join(map(printable, _describe(summary, arguments.scheme.lower(), arguments.out))))


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]+)?) ?([kmg]?)b?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"must be a size such as 500MB or 2GB, not {text!r}")
    return round(float(match[1]) * _UNITS[match[2]])


def _describe(summary: Summary, name: str, out: str) -> list[str]:
    scheme, before, after = summary.scheme, summary.bytes_before, summary.bytes_after
    details = [name, f"groups of {scheme.block}" if scheme.block else "per channel"]
    details += ["asymmetric"] * (scheme.mapping == "affine")
    details += ["clipping searched"] * bool(scheme.clip_search)
    worst = sorted(summary.snr_db.items(), key=lambda layer: layer[1])[:_WORST_LAYERS]
    return [
        f"Compressed {len(summary.snr_db)} layers ({', '.join(details)}) into {out}",
        f"{_size(before)} -> {_size(after)} ({after / before:.0%}) in {summary.seconds:.1f} s",
        "",
        "Worst layers, by signal-to-noise ratio:",
        *table([[f"  {module}", f"{snr_db:.1f} dB"] for module, snr_db in worst]),
        *(["", "Left as they are:", *_kept_lines(summary.kept)] if summary.kept else []),
    ]


def _kept_lines(kept: dict[str, str]) -> list[str]:
    """Names that differ only in their numbers share a line."""
    kinds = {name: re.sub(r"\b[0-9]+\b", "*", name) for name in kept}
    counts = Counter((reason, kinds[name]) for name, reason in kept.items())
    lines: dict[str, dict[str, None]] = {}
    for name, reason in kept.items():
        count = counts[reason, kinds[name]]
        lines.setdefault(reason, {})[name if count == 1 else f"{kinds[name]} ({count})"] = None
    return [
        line
        for reason, names in lines.items()
        for line in (f"  {reason}", *(f"    {name}" for name in names))
    ]


def _size(count: int) -> str:
    unit = "GB" if count >= 10**9 else "MB" if count >= 10**6 else "kB"
    return f"{count / _UNITS[unit[0].lower()]:.{2 if unit == 'GB' else 1}f} {unit}"
