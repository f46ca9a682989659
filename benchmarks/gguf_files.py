"""GGUF files beside `llama-quantize`'s: `python -m benchmarks.gguf_files COMMAND`. Linux only."""

import argparse
import hashlib
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numba
import numpy as np

from benchmarks.commands import Results, print_row, watch
from benchmarks.ggml import PREFIX, build
from benchmarks.texts import news, wikipedia
from nbquant.checkpoint import compress
from nbquant.checkpoint._text import Text

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
MIXES = ("q2_k", "q3_k_m", "q4_k_m", "q6_k", "iq4_xs")
TOOLS = OURS, THEIRS = ("nbquant", "llama-quantize")

_THREADS = numba.config.NUMBA_NUM_THREADS
_CONTEXT = 512


def quality(arguments: argparse.Namespace) -> None:
    """nbquant's files are made anew in every run, and scored again only if their bytes changed."""
    results, ratios = Results(arguments.folder / "results.json"), []
    figures = [f"{what}, {tool}" for what in ("MB", "Seconds", "KL") for tool in TOOLS]
    print_row("Model", "Mix", "Importance", *figures, "KL ratio")
    print("|---|---|---" + "|--:" * (len(figures) + 1) + "|")
    for model in arguments.models:
        source, imatrix, logits = _prepare(model, arguments)
        for mix in arguments.mixes:
            for has_importance in arguments.importance:
                weights = imatrix if has_importance == "yes" else None
                case = source, mix, weights, logits, arguments.rounds, results
                key = (logits.name, mix, weights and weights.name, _THREADS, arguments.rounds)
                rows = _measure(OURS, *case), results.get(key, _measure, THEIRS, *case)
                ratios.append(rows[0]["kl"] / rows[1]["kl"])
                styles = {"megabytes": ".1f", "seconds": ".1f", "kl": ".4f"}
                cells = [format(row[what], style) for what, style in styles.items() for row in rows]
                print_row(
                    model.split("/")[-1], f"`{mix}`", has_importance, *cells, f"{ratios[-1]:.2f}"
                )
    print(
        f"\nThe KL ratio has a geometric mean of {statistics.geometric_mean(ratios):.3f}, "
        f"and is at most {max(ratios):.3f}.\n"
        f"Scored on {arguments.chunks} chunks, with {_THREADS} threads and llama.cpp {build()}."
    )


def large(arguments: argparse.Namespace) -> None:
    """Time and private memory, on random weights in the shapes of Qwen2.5-1.5B."""
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        source, out = Path(scratch, "source.gguf"), Path(scratch, "out.gguf")
        sizes = _write_synthetic(source, arguments.layers)
        print(f"{sum(sizes):,} weights; the largest tensor has {2 * max(sizes) / 1e6:.0f} MB")
        for mix in arguments.mixes:
            for tool in arguments.tools:
                seconds, memory = _quantize(tool, source, out, mix, None, arguments.rounds)
                print(f"{mix} {tool}: {seconds:.1f} s, {memory / 1e6:.0f} MB private", flush=True)


def agreement(arguments: argparse.Namespace) -> None:
    """`evaluate` beside `llama-perplexity`, on `llama-quantize`'s files."""
    from nbquant.checkpoint._comparing.comparison import Comparison

    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        source, logits, text = (Path(scratch, name) for name in ("f32.gguf", "logits", "news.txt"))
        files = [Path(scratch, f"{mix}.gguf") for mix in arguments.mixes]
        text.write_text(news(arguments.folder), encoding="utf-8")
        compress(arguments.model, source, "f32")
        options = "--chunks", arguments.chunks, "--no-escape", "--kl-divergence-base", logits
        _run_model("perplexity", source, "-f", text, *options)
        for file in files:
            _quantize(THEIRS, source, file, file.stem, None, 1)
        samples = Text.checked("text", text, arguments.chunks, _CONTEXT)
        comparison = Comparison(arguments.model, files, None, samples, arguments.chunks)
        _, *results = comparison.run(lambda done, total: None)
        titles = "Perplexity", "KL", "Same top token (%)"
        print_row("Mix", *(cell for title in titles for cell in (title, "By llama.cpp")))
        print("|---" + "|--:" * 2 * len(titles) + "|")
        for file, (_, tokens) in zip(files, results, strict=True):
            log = _run_model("perplexity", file, "--kl-divergence", *options)
            # llama-perplexity scores the second half of each chunk.
            loss, kl, agrees = (values[:, _CONTEXT // 2 :].mean() for values in tokens)
            cells = []
            for name, ours, style in (
                (r"Mean PPL\(Q\)", np.exp(loss), ".3f"),
                ("Mean +KLD", kl, ".5f"),
                ("Same top p", 100 * agrees, ".1f"),
            ):
                theirs = float(re.findall(rf"{name} *: +(\S+)", log)[0])
                cells += [format(ours, style), format(theirs, style)]
            print_row(f"`{file.stem}`", *cells)


def _prepare(model: str, arguments: argparse.Namespace) -> tuple[Path, Path, Path]:
    """The float16 file, its importance on Wikipedia, and its logits on news."""
    stem = arguments.folder / model.replace("/", "--")
    source = Path(f"{stem}.gguf")
    imatrix = Path(f"{stem}.imatrix-{arguments.calibration_chunks}.gguf")
    logits = Path(f"{stem}.logits-{arguments.chunks}")
    if not source.exists():
        compress(model, source, "f16")
    for path, program, option, text, chunks in (
        (imatrix, "imatrix", "-o", wikipedia, arguments.calibration_chunks),
        (logits, "perplexity", "--kl-divergence-base", news, arguments.chunks),
    ):
        if not path.exists():
            partial, prompt = path.with_name("partial.gguf"), path.with_name("prompt.txt")
            prompt.write_text(text(arguments.folder), encoding="utf-8")
            _run_model(program, source, "-f", prompt, "--chunks", chunks, option, partial)
            partial.replace(path)
    return source, imatrix, logits


def _measure(
    tool: str,
    source: Path,
    mix: str,
    imatrix: Path | None,
    logits: Path,
    rounds: int,
    results: Results,
) -> dict[str, float]:
    out = source.with_name("quantized.gguf")
    seconds, _ = _quantize(tool, source, out, mix, imatrix, rounds)
    with out.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    kl = results.get((logits.name, digest), _divergence, out, logits)
    return {"megabytes": out.stat().st_size / 1e6, "seconds": seconds, "kl": kl}


def _quantize(
    tool: str, source: Path, out: Path, mix: str, imatrix: Path | None, rounds: int
) -> tuple[float, int]:
    """The median time of the whole command, and its peak of private memory."""
    options = ["--imatrix", imatrix] if imatrix else []
    if tool == OURS:
        command = [sys.executable, "-m", "nbquant", "compress", source, out, "-s", mix, *options]
        watch(command, out)  # This may compile kernels.
    else:
        command = [PREFIX / "bin" / THEIRS, *options, source, out, mix, str(_THREADS)]
    times, peaks = zip(*(watch(command, out) for _ in range(rounds)), strict=True)
    return statistics.median(times), max(peaks)


def _divergence(model: Path, logits: Path) -> float:
    log = _run_model("perplexity", model, "--kl-divergence-base", logits, "--kl-divergence")
    return float(re.findall(r"Mean +KLD: +(\S+)", log)[0])


def _run_model(program: str, model: Path, *options: Any) -> str:
    command = [PREFIX / "bin" / f"llama-{program}", "-m", model, "-c", _CONTEXT, "-b", _CONTEXT]
    command += ["-t", _THREADS, *options]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout + done.stderr


def _write_synthetic(path: Path, layers: int) -> list[int]:
    """Returns the size of each matrix."""
    tokens, width, inner, shared = 151_936, 1536, 8960, 256
    layer = {"attn_q": (width, width), "attn_k": (shared, width), "attn_v": (shared, width)}
    layer |= {"attn_output": (width, width), "ffn_down": (width, inner)}
    layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width)}
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes["token_embd"] = tokens, width
    writer = gguf.GGUFWriter(path, "qwen2")
    counts = {"block_count": layers, "context_length": 32_768, "embedding_length": width}
    counts |= {"feed_forward_length": inner, "attention.head_count": 12}
    for key, count in (counts | {"attention.head_count_kv": 2}).items():
        writer.add_uint32(f"qwen2.{key}", count)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_token_list([str(token) for token in range(tokens)])
    # Every matrix is a view of the start of this one.
    values = np.resize(
        np.random.default_rng(0).normal(0, 0.02, 2**22 + 1).astype("f2"), tokens * width
    )
    for name, (rows, columns) in shapes.items():
        writer.add_tensor(f"{name}.weight", values[: rows * columns].reshape(rows, columns))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return [rows * columns for rows, columns in shapes.values()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf_files")
    commands = parser.add_subparsers(required=True)

    def add(function: Callable[..., None], *mixes: str) -> argparse.ArgumentParser:
        command = commands.add_parser(function.__name__, help=function.__doc__)
        command.set_defaults(run=function)
        command.add_argument("--mixes", nargs="+", default=mixes)
        command.add_argument("--folder", type=Path, default=Path(".cache/gguf"), help="for results")
        return command

    real, synthetic = add(quality, *MIXES), add(large, "q4_k_m")
    for command in real, synthetic:
        command.add_argument("--rounds", type=int, default=3, help="timed runs of each command")
    scores = add(agreement, "q8_0", "q4_k_m", "q2_k")
    scores.add_argument("--model", default=MODELS[0])
    scores.add_argument("--chunks", type=int, default=4, help=f"of {_CONTEXT} tokens")
    real.add_argument("--models", nargs="+", default=MODELS)
    real.add_argument("--importance", nargs="+", choices=("no", "yes"), default=("no", "yes"))
    real.add_argument(
        "--chunks", type=int, default=16, help=f"of {_CONTEXT} tokens; half are scored"
    )
    real.add_argument("--calibration-chunks", type=int, default=16)
    synthetic.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    synthetic.add_argument("--layers", type=int, default=28)
    arguments = parser.parse_args()
    if build() is None:
        parser.error(f"llama.cpp is not in {PREFIX}: run `make peers`")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    arguments.run(arguments)


if __name__ == "__main__":
    main()
