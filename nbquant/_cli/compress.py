"""Compress a model into a checkpoint that transformers and vLLM load, or a GGUF file."""

import argparse
import re

from nbquant._cli.common import (
    Once,
    add_sample_options,
    add_scheme_options,
    progress_bar,
    swallowed_by_ignore,
)
from nbquant._cli.summary import describe
from nbquant.checkpoint._compress import SHARD_SIZE, compress
from nbquant.checkpoint._gguf_request import DEFAULT_MIX, MIXES
from nbquant.checkpoint._request import SCHEMES
from nbquant.checkpoint._text import CALIBRATION_SAMPLES

_EXAMPLES = """\
examples:
  int4 in groups, from the Hub
    nbquant compress HuggingFaceTB/SmolLM2-135M-Instruct smol-int4

  Closer to the source, by running it on a text
    nbquant compress my-model out --calibration text.txt

  The best model that fits a size
    nbquant compress my-model out.gguf --calibration text.txt --size 4GB

  The embedding too, with zero points
    nbquant compress my-model out --embeddings int4 --asymmetric

  More bits for some layers, and a float head
    nbquant compress my-model out --layer down_proj=int8 --ignore lm_head

  Weights and activations in int8
    nbquant compress my-model out --scheme int8 --activations

  FP8 in tiles, from a tagged version
    nbquant compress owner/model out --revision v2 --scheme fp8 --group-size 128x128

  A file for llama.cpp, with the importance that llama-imatrix measured
    nbquant compress model-f16.gguf out.gguf --scheme q4_k_m --imatrix imatrix.gguf
"""

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    source = parser.add_argument(
        "source", metavar="SOURCE", help="a model folder, a Hugging Face name or a .gguf file"
    )
    out = parser.add_argument("out", metavar="OUT", help="the folder or .gguf file to write")
    # `run` reports them missing, since only it can see that --ignore took them.
    source.required = out.required = False
    parser.set_defaults(usage_error=parser.error)
    parser.add_argument(
        "-s",
        "--scheme",
        action=Once,
        metavar="NAME",
        help=f"{', '.join(SCHEMES)} (default: int4), or with options as in int4-g64-asym. "
        f"For a .gguf file: {', '.join(MIXES)} (default: {DEFAULT_MIX})",
    )
    add_scheme_options(parser)
    parser.add_argument(
        "--layer",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN=SCHEME",
        help="another scheme for some layers, and for those that are fused with them. Can be "
        "repeated: the last pattern that matches counts",
    )
    parser.add_argument(
        "--embeddings",
        action=Once,
        metavar="SCHEME",
        help="compress the token embedding too, and a head that is tied to it",
    )
    parser.add_argument(
        "--activations",
        action="store_true",
        help="with int8 or fp8, have the runtime quantize each layer's input, token by token",
    )
    parser.add_argument(
        "--calibration",
        action=Once,
        metavar="TEXT",
        help="run a causal language model on this UTF-8 file, or .jsonl of texts or chat messages, "
        "and quantize each layer for the inputs that it gets",
    )
    add_sample_options(parser, str(CALIBRATION_SAMPLES))
    parser.add_argument(
        "--size",
        action=Once,
        type=_byte_count,
        metavar="SIZE",
        help="with --calibration, choose each tensor's scheme for the best model whose weights "
        "take at most this much, such as 114MB or 4.5GB",
    )
    parser.add_argument(
        "--imatrix",
        action=Once,
        metavar="FILE",
        help="for a .gguf file, the importance of each column, from llama-imatrix",
    )
    parser.add_argument(
        "--revision", action=Once, metavar="NAME", help="the branch, tag or commit to download"
    )
    parser.add_argument(
        "--shard-size",
        action=Once,
        type=_byte_count,
        default=SHARD_SIZE,
        metavar="SIZE",
        help=f"the most to put in one file and hold in memory (default: {SHARD_SIZE // 10**6}MB)",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="replace OUT if it holds a checkpoint and nothing else, or is a GGUF file",
    )


def run(arguments: argparse.Namespace) -> None:
    _find_positionals(arguments)
    with progress_bar("Compressing") as show:
        summary = compress(
            arguments.source,
            arguments.out,
            arguments.scheme,
            group_size=arguments.group_size,
            asymmetric=arguments.asymmetric,
            clip_search=arguments.clip_search,
            ignore=arguments.ignore,
            layer=arguments.layer,
            embeddings=arguments.embeddings,
            activations=arguments.activations,
            calibration=arguments.calibration,
            samples=arguments.samples,
            sample_length=arguments.sample_length,
            size=arguments.size,
            imatrix=arguments.imatrix,
            revision=arguments.revision,
            shard_size=arguments.shard_size,
            force=arguments.force,
            progress=show,
        )
    print(describe(summary, arguments.out))


def _find_positionals(arguments: argparse.Namespace) -> None:
    """An option that takes many values also takes the paths that follow it."""
    paths = [text for text in arguments.layer if "=" not in text]
    if arguments.source is None and len(paths) == 2 and arguments.layer[-2:] == paths:
        *arguments.layer, arguments.source, arguments.out = arguments.layer
    if arguments.out is None:
        missing = ["SOURCE", "OUT"] if arguments.source is None else ["OUT"]
        message = f"the following arguments are required: {', '.join(missing)}"
        if len(arguments.ignore) > 1:
            message += f". {swallowed_by_ignore(arguments.ignore, ' and '.join(missing))}"
        elif paths:
            message += f". --layer took {paths[0]!r}: put SOURCE and OUT before --layer"
        arguments.usage_error(message)


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]+)?) ?([kmg]?)b?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"must be a size such as 500MB or 2GB, not {text!r}")
    return round(float(match[1]) * _UNITS[match[2]])
