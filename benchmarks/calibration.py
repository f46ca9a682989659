"""Calibrated models beside their peers': `python -m benchmarks.calibration COMMAND`. Linux only.

All tools calibrate on the same samples of Wikipedia, and `evaluate` scores their files on news.
"""

import argparse
import functools
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.numpy import load_file, save_file

from benchmarks.commands import Results, print_row, watch
from benchmarks.feedback import PEER_PYTHON
from benchmarks.ggml import PREFIX
from benchmarks.texts import news, wikipedia
from nbquant.checkpoint import compress, evaluate
from nbquant.checkpoint._source import open_source

SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
GPT2 = "openai-community/gpt2"
PLAIN, CALIBRATED, SIZED = "nbquant, no text", "nbquant --calibration", "nbquant --size"
SIZED_GGUF, GPTQ, LLAMA = "nbquant --size, GGUF", "llm-compressor GPTQ", "llama-quantize, imatrix"

_SAMPLES, _LENGTH = 16, 512
_INT4 = "int4-g64", "int4-g64-asym"
#: For each model, what each tool makes of it.
_CASES = {
    SMALL: {
        SIZED: ("90MB", "114MB"),
        SIZED_GGUF: ("88MB", "105MB"),
        CALIBRATED: _INT4,
        PLAIN: ("int4-g64",),
        GPTQ: _INT4,
        LLAMA: ("q2_k", "q3_k_m", "q4_k_m", "q5_k_m"),
    },
    GPT2: {CALIBRATED: ("q4_k_m", "q2_k"), LLAMA: ("q4_k_m", "q2_k")},
    LARGER: {SIZED: ("261MB",), CALIBRATED: _INT4[:1], GPTQ: _INT4[:1]},
}


class Made(NamedTuple):
    tool: str
    option: str
    path: Path
    seconds: float
    memory: int


class Workshop:
    """Makes one model's files, and keeps them and their figures in `folder` for the next run."""

    def __init__(self, model: str, folder: Path) -> None:
        self._source, self._folder = _folder_of(model), folder / model.split("/")[-1]
        self._folder.mkdir(parents=True, exist_ok=True)
        self._results = Results(self._folder / "results.json")
        self._text, self._news = _written(wikipedia, folder), _written(news, folder)

    def make(self, tool: str, option: str) -> Made:
        is_gguf = tool == SIZED_GGUF or option.startswith("q")
        path = self._folder / (re.sub(r"\W+", "-", f"{tool} {option}") + ".gguf" * is_gguf)
        return Made(
            tool, option, path, *self._results.get((path.name,), self._run, tool, option, path)
        )

    def scores(self, files: list[Made]) -> list[list[float]]:
        """Bytes, KL and its standard error."""
        new = [made.path for made in files if not self._results.has(("score", made.path.name))]
        for score in evaluate(self._source, new, text=self._news).quantized if new else ():
            figures = score.bytes, score.kl, score.kl_standard_error
            self._results.get(("score", Path(score.name).name), list, figures)
        return [self._results.get(("score", made.path.name), list) for made in files]

    def _run(self, tool: str, option: str, out: Path) -> tuple[float, int]:
        if tool == GPTQ:
            script = Path(__file__).with_name("llm_compressor") / "model.py"
            return watch(
                [PEER_PYTHON, script, self._source, out, self._text, _SAMPLES, option], out
            )
        if tool == LLAMA:
            floats, imatrix = self._folder / "f16.gguf", self._folder / "imatrix.gguf"
            first = self._results.get(("imatrix",), self._measure_importance, floats, imatrix)
            program = PREFIX / "bin" / "llama-quantize"
            second = watch([program, "--imatrix", imatrix, floats, out, option], out)
            return first[0] + second[0], max(first[1], second[1])
        options = ["--size" if tool in (SIZED, SIZED_GGUF) else "--scheme", option]
        if tool != PLAIN:
            options += ["--calibration", self._text, "--samples", _SAMPLES]
        return watch(_command(self._source, out, *options), out)

    def _measure_importance(self, floats: Path, out: Path) -> tuple[float, int]:
        compress(self._source, floats, "f16", force=True)
        options = "-c", _LENGTH, "-b", _LENGTH, "--chunks", _SAMPLES, "--no-ppl", "--process-output"
        program = PREFIX / "bin" / "llama-imatrix"
        return watch([program, "-m", floats, "-f", self._text, *options, "-o", out], out)


def compare(arguments: argparse.Namespace) -> None:
    """Size, time, memory and KL. Delete the folder to measure anew, and run nothing else."""
    print_row("Model", "Tool", "Option", "MB", "Seconds", "Memory (MB)", "KL")
    print("|---" * 3 + "|--:" * 4 + "|")
    for model in arguments.models:
        workshop = Workshop(model, arguments.folder)
        cases = [(tool, option) for tool, options in _CASES[model].items() for option in options]
        files = [
            workshop.make(*case) for case in cases if re.search(arguments.only, " ".join(case))
        ]
        scores = workshop.scores(files)
        for made, (size, kl, error) in zip(files, scores, strict=True):
            print_row(
                *(model.split("/")[-1], made.tool, f"`{made.option}`", f"{size / 1e6:.1f}"),
                *(f"{made.seconds:.0f}", f"{made.memory / 1e6:,.0f}", f"{kl:.4f} ± {error:.4f}"),
            )
        if model == SMALL and arguments.plot:
            from nbquant._cli.kl_plot import Point, draw_points

            points = [Point(m.option, m.tool, *s) for m, s in zip(files, scores, strict=True)]
            draw_points(
                points, "SmolLM2-135M-Instruct: lower is better", arguments.plot, joined=True
            )


def memory(arguments: argparse.Namespace) -> None:
    """On the small model, and on one with ten times as many blocks."""
    source, text = _folder_of(SMALL), _written(wikipedia, arguments.folder)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        out = Path(scratch, "out")
        for folder in source, _deepened(source, Path(scratch, "deep"), arguments.times):
            options = "--calibration", text, "--samples", arguments.samples, "--shard-size", "100MB"
            seconds, peak = watch(_command(folder, out, *options), out)
            size = (folder / "model.safetensors").stat().st_size
            print(f"{size / 1e6:,.0f} MB in: {seconds:.0f} s, {peak / 1e6:,.0f} MB private")


def _deepened(source: Path, folder: Path, times: int) -> Path:
    """Repeats the blocks until the model has so many times its values."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "config.json"))
    config, tensors = (
        json.loads((source / "config.json").read_text()),
        load_file(source / "model.safetensors"),
    )
    first = {name: x for name, x in tensors.items() if ".layers.0." in name}
    depth = config["num_hidden_layers"]
    total, block = (sum(x.size for x in group.values()) for group in (tensors, first))
    config["num_hidden_layers"] += -(-(times - 1) * total // block)
    for number in range(depth, config["num_hidden_layers"]):
        for name in first:
            original = tensors[name.replace(".0.", f".{number % depth}.")]
            tensors[name.replace(".0.", f".{number}.")] = original
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _command(*arguments: Any) -> list[Any]:
    return [sys.executable, "-m", "nbquant", "compress", *arguments]


@functools.cache
def _folder_of(model: str) -> Path:
    folder = open_source(model).folder
    assert folder is not None
    return folder


def _written(text: Any, folder: Path) -> Path:
    path = folder / f"{text.__name__}.txt"
    path.write_text(text(folder), encoding="utf-8")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration")
    commands = parser.add_subparsers(required=True)
    models, sizes = (commands.add_parser(f.__name__, help=f.__doc__) for f in (compare, memory))
    for command, function in (models, compare), (sizes, memory):
        command.set_defaults(run=function)
        command.add_argument("--folder", type=Path, default=Path(".cache/calibration"))
    models.add_argument("--models", nargs="+", choices=_CASES, default=list(_CASES))
    models.add_argument("--only", default="", metavar="REGEX", help="of a tool and its option")
    models.add_argument("--plot", type=Path, help="for the small model's KL against its size")
    sizes.add_argument("--times", type=int, default=10)
    sizes.add_argument("--samples", type=int, default=2)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    arguments.run(arguments)


if __name__ == "__main__":
    main()
