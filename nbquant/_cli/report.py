"""Measure the size, error and speed of quantization schemes on each tensor."""

import argparse
import json
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from nbquant._cli.common import (
    add_output_options,
    add_scheme_options,
    json_number,
    progress_bar,
    swallowed_by_ignore,
)
from nbquant._cli.report_table import as_table
from nbquant.checkpoint._decoding import decoded_tensors, quantization_method
from nbquant.checkpoint._files import CONFIG_LIMITS, read_json
from nbquant.checkpoint._gguf_request import is_gguf_file
from nbquant.checkpoint._patterns import is_ignored_by, warn_of_idle_patterns
from nbquant.checkpoint._report import (
    KNOWN_NAMES,
    Measurement,
    Row,
    measure,
    sample_tensors,
    totals,
    why_unmeasured,
)
from nbquant.checkpoint._schemes import Options
from nbquant.checkpoint._source import CONFIG, open_source
from nbquant.checkpoint._tensor import Tensor

_DEFAULT_SCHEMES = ("int8", "fp8", "mxfp8", "int4", "nf4", "nvfp4", "mxfp4")
_MOST_REASONS = 3
_EXAMPLES = """\
examples:
  The usual schemes on a model: their totals, and the worst layers
    nbquant report HuggingFaceTB/SmolLM2-135M-Instruct

  Two schemes on its Linear layers alone, with a picture
    nbquant report my-model -s int4,nvfp4 --plot error.png --ignore embed_tokens '*norm'

  Every tensor of one file, in groups of 32 with zero points
    nbquant report weights.npz -s int3,int4 --group-size 32 --asymmetric --full

  Totals for a script
    nbquant report model.safetensors --totals --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="a .safetensors, .gguf, .npy or .npz file, a model folder or a Hugging Face name "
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
    detail = parser.add_mutually_exclusive_group()
    for name, effect in (
        ("totals", "leave out the single tensors"),
        ("full", "list every tensor, not only the worst layers"),
    ):
        detail.add_argument(
            f"--{name}", dest="detail", action="store_const", const=name, help=effect
        )
    add_output_options(parser, "error against size, and by layer,")


def run(arguments: argparse.Namespace) -> None:
    options = Options(arguments.group_size, arguments.asymmetric, arguments.clip_search)
    if arguments.plot:
        from nbquant._cli import plot

        plot.check_destination(arguments.plot)
    tensors, skipped, method = _select(arguments.source, arguments.ignore)
    rows, done, total = [], 0, sum(tensor.size for tensor in tensors)
    with progress_bar("Measuring") as show:
        show(done, total)
        for row in measure(tensors, arguments.scheme or _DEFAULT_SCHEMES, options):
            rows.append(row)
            show(done := done + row.tensor.size, total)
    if not totals(rows):
        reasons = dict.fromkeys(str(reason) for row in rows for reason in row.outcomes.values())
        raise ValueError(f"every tensor was skipped: {'; '.join(list(reasons)[:_MOST_REASONS])}")
    if method:
        warnings.warn(
            f"the model is already quantized ({method}): errors are measured against its decoded "
            "weights, and leave out what it has lost already",
            stacklevel=1,
        )
    if arguments.json:
        print(_as_json(rows, skipped, only_totals=arguments.detail == "totals"))
    else:
        print(as_table(rows, skipped, arguments.detail or "worst"))
    if arguments.plot:
        plot.draw(rows, arguments.source or "Built-in data", arguments.plot)


def _select(
    source: str | None, ignore: Sequence[str]
) -> tuple[list[Tensor], list[Tensor], str | None]:
    """What is not ignored: the float tensors, and the others. Also the source's `quant_method`."""

    def is_ignored(name: str) -> bool:
        return any(is_ignored_by(name, pattern) for pattern in ignore)

    if source is None and any(map(_looks_like_a_source, ignore[1:])):
        raise ValueError(swallowed_by_ignore(ignore, "SOURCE"))
    found, method = (sample_tensors(), None) if source is None else _open(source, is_ignored)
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
    return floats, others, method


def _open(source: str, is_ignored: Callable[[str], bool]) -> tuple[list[Tensor], str | None]:
    """The source's tensors, and the method that they are decoded from, if any."""
    if is_gguf_file(source):
        from nbquant.checkpoint._gguf.decoded import decoded_gguf

        return decoded_gguf(source)
    model = open_source(source, is_ignored)
    path = model.folder and model.folder / CONFIG
    config = read_json(path, CONFIG_LIMITS) if path and path.exists() else {}
    return decoded_tensors(model, config, is_ignored), quantization_method(config)


def _looks_like_a_source(pattern: str) -> bool:
    return not pattern.startswith("re:") and ("/" in pattern or os.path.exists(pattern))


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
    others = [
        {"tensor": tensor.name, "skipped": why_unmeasured(tensor)}
        for tensor in ([] if only_totals else skipped)
    ]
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
    return {"scheme": scheme} | {k: json_number(v) for k, v in figures.items()}
