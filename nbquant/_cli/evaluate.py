"""Measure how far quantized models are from their source: perplexity and KL on a text."""

import argparse
import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

from nbquant._cli.common import (
    Once,
    add_output_options,
    add_sample_options,
    json_number,
    progress_bar,
    size_text,
    table,
)
from nbquant.checkpoint import Evaluation, Score, evaluate
from nbquant.checkpoint._evaluate import SAMPLES
from nbquant.checkpoint._gguf_request import is_gguf_file

_HEADINGS = ("model", "size", "bits/weight", "perplexity", "KL", "+/-", "same top token", "")
_WEIGHTS_ALONE = "weights alone"
_EXAMPLES = """\
examples:
  A checkpoint and a GGUF file, against the model that they were made from
    nbquant evaluate HuggingFaceTB/SmolLM2-135M-Instruct smol-int4 smol.gguf --text news.txt

  More text, and a picture of KL against size
    nbquant evaluate my-model out/*.gguf --text chats.jsonl --samples 64 --plot kl.png
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "source", metavar="SOURCE", help="the float model: a folder or a Hugging Face name"
    )
    parser.add_argument(
        "quantized",
        nargs="+",
        metavar="QUANTIZED",
        help="a quantized model's folder or Hugging Face name, or a .gguf file",
    )
    parser.add_argument(
        "--text",
        action=Once,
        required=True,
        metavar="FILE",
        help="UTF-8 text, or .jsonl of texts or chat messages. Not the text of the calibration",
    )
    add_sample_options(parser, str(SAMPLES))
    parser.add_argument(
        "--revision", action=Once, metavar="NAME", help="the branch, tag or commit of SOURCE"
    )
    add_output_options(parser, "KL against size")


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        from nbquant._cli import plot

        plot.check_destination(arguments.plot)
    with progress_bar("Evaluating") as show:
        result = evaluate(
            arguments.source,
            *arguments.quantized,
            text=arguments.text,
            samples=arguments.samples,
            sample_length=arguments.sample_length,
            revision=arguments.revision,
            progress=show,
        )
    print(_as_json(result) if arguments.json else _as_table(result))
    if arguments.plot:
        _draw(result, arguments.plot)


def _as_table(result: Evaluation) -> str:
    lines = table([_HEADINGS, *map(_cells, (result.source, *result.quantized))])
    lines += ["", f"KL is from the source, in nats, over {_extent(result)}."]
    if result.samples > 1:
        lines.append("+/- is its standard error, with each sample as one observation.")
    else:
        lines.append("A standard error needs two samples or more.")
    return "\n".join(lines)


def _extent(result: Evaluation) -> str:
    samples = f"{result.samples:,} sample{'s' * (result.samples > 1)}"
    return f"{samples} of {result.sample_length:,} tokens"


def _cells(score: Score) -> list[str]:
    others = " and ".join(score.not_simulated)
    kl_style = ".1e" if 0 < score.kl < 1e-3 else ".4f"
    return [
        score.name,
        size_text(score.bytes),
        f"{score.bits_per_weight:.2f}",
        _figure(score.perplexity, ".3f" if score.perplexity < 1e6 else ".2e"),
        _figure(score.kl, kl_style),
        _figure(score.kl_standard_error, kl_style),
        _figure(score.top_token_agreement, ".1%"),
        f"{_WEIGHTS_ALONE}: {others} not simulated" if others else "",
    ]


def _figure(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, style)


def _as_json(result: Evaluation) -> str:
    content = {
        "samples": result.samples,
        "sample_length": result.sample_length,
        "positions": result.positions,
        "source": _fields(result.source),
        "quantized": list(map(_fields, result.quantized)),
    }
    return json.dumps(content, indent=1, allow_nan=False)


def _fields(score: Score) -> dict[str, Any]:
    fields = dataclasses.asdict(score)
    return {k: json_number(v) if isinstance(v, float) else v for k, v in fields.items()}


def _draw(result: Evaluation, path: Path) -> None:
    from nbquant._cli.kl_plot import Point, draw_points

    paths = [Path(os.path.normpath(score.name)) for score in result.quantized]
    are_distinct = len({each.name for each in paths}) == len(paths)
    points = [
        Point(
            each.name if are_distinct else score.name,
            ("GGUF" if is_gguf_file(score.name) else "safetensors")
            + f", {_WEIGHTS_ALONE}" * bool(score.not_simulated),
            score.bytes,
            score.kl,
            score.kl_standard_error,
        )
        for each, score in zip(paths, result.quantized, strict=True)
    ]
    title = f"{result.source.name} ({size_text(result.source.bytes)}), on {_extent(result)}"
    draw_points(points, title, path)
