"""Measures `nbquant compress` on a real model: `python -m benchmarks.checkpoints COMMAND`."""

import argparse
import pydoc_data.topics
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import nbquant as nq
from nbquant.checkpoint import Summary, compress, evaluate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = ("int8", "fp8", "mxfp8", "int4", "int4 asymmetric", "nvfp4", "mxfp4")

#: Prose from the Python Language Reference, which ships with Python.
_TOPICS = ("objects", "execmodel", "types")
_SAMPLES, _SAMPLE_LENGTH = 4, 1024

_BASELINE = "import shutil, sys, numba; shutil.copyfile(*sys.argv[1:])"
_LLM_COMPRESSOR = """
import sys
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from llmcompressor import model_free_ptq
weights = QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=64)
scheme = QuantizationScheme(targets=["Linear"], weights=weights)
ignore = ["lm_head", "model.embed_tokens"]
model_free_ptq(*sys.argv[1:], scheme=scheme, ignore=ignore, device="cpu")
"""


def quality(source: Path, scratch: Path, arguments: argparse.Namespace) -> None:
    """What `evaluate` finds, after checking that transformers finds nbquant's weights."""
    text = scratch / "text.txt"
    text.write_text("\n".join(pydoc_data.topics.topics[t] for t in _TOPICS), encoding="utf-8")
    folders = []
    for case in arguments.schemes or SCHEMES:
        name, *flags = case.split()
        for label, search in ((case, False), (f"{case}, searched", True)):
            folders.append(out := scratch / label)
            summary = compress(source, out, name, asymmetric=bool(flags), clip_search=search)
            _check_weights(source, out, summary)
    result = evaluate(source, folders, text=text, samples=_SAMPLES, sample_length=_SAMPLE_LENGTH)
    labels = "source", *(folder.name for folder in folders)
    for label, score in zip(labels, (result.source, *result.quantized), strict=True):
        print(
            f"{label:<26}{score.bytes / 1e6:6.1f} MB  perplexity {score.perplexity:.2f}  "
            f"KL {score.kl:.4f} +/- {score.kl_standard_error:.4f}"
        )


def speed(source: Path, scratch: Path, arguments: argparse.Namespace) -> None:
    """The whole command's time, beside a process that imports Numba and copies the weights."""
    out = scratch / "out"
    commands: dict[str, list[Any]] = {
        "import and copy": [sys.executable, "-c", _BASELINE, source / "model.safetensors", out]
    }
    for case in arguments.schemes or SCHEMES:
        name, *flags = case.split()
        commands[case] = _command(source, out, "-s", name, *(f"--{flag}" for flag in flags))
        commands[f"{case}, searched"] = [*commands[case], "--clip-search"]
    if arguments.llm_compressor:
        commands["llm-compressor int4"] = [arguments.llm_compressor, "-c", _LLM_COMPRESSOR]
        commands["llm-compressor int4"] += [source, out]
    times: dict[str, list[float]] = {label: [] for label in commands}
    for _ in range(1 + arguments.rounds):
        for label, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            times[label].append(time.perf_counter() - start)
            shutil.rmtree(out) if out.is_dir() else out.unlink()
    # The first round fills the caches.
    medians = {label: statistics.median(seconds[1:]) for label, seconds in times.items()}
    for label, seconds in medians.items():
        print(f"{label:<26}{seconds:6.2f} s {seconds / medians['import and copy']:6.1f}x")


def memory(source: Path, scratch: Path, arguments: argparse.Namespace) -> None:
    """Peak resident memory, on the model and on one that is ten times as large. Linux only."""
    larger = _enlarged(source, scratch / "larger", 10)
    for folder, shard_size in ((source, "500MB"), (larger, "500MB"), (larger, "100MB")):
        command = _command(folder, scratch / "out", "--shard-size", shard_size)
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        peak = _peak_memory(command)
        print(f"{size / 1e6:5.0f} MB in, shards of {shard_size}: peak {peak / 1e6:.0f} MB")
        shutil.rmtree(scratch / "out")
    peak = _peak_memory([sys.executable, "-c", "import nbquant"])
    print(f"import nbquant: peak {peak / 1e6:.0f} MB")


def _command(*arguments: Any) -> list[Any]:
    return [sys.executable, "-m", "nbquant", "compress", *arguments]


def _load(folder: Path) -> Any:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model(torch.tensor([[1]]))  # The first call expands the weights.
    return model


def _check_weights(source: Path, out: Path, summary: Summary) -> None:
    loaded, stored = _load(out).state_dict(), safe_open(out / "model.safetensors", "numpy")
    for name, x in load_file(source / "model.safetensors").items():
        if name not in summary.kept:
            scheme = summary.scheme
            if scheme.tensor_scale:
                divisor = stored.get_tensor(f"{name}_global_scale")[0]
                scheme = scheme.replace(tensor_scale=float(1 / divisor))
            x = nq.fake_quantize_dynamic(x, scheme)
        if not np.array_equal(loaded[name].float().numpy(), x.astype(np.float32)):
            raise SystemExit(f"transformers has other values for {name} with {summary.scheme}")


def _enlarged(source: Path, folder: Path, copies: int) -> Path:
    """One file that holds every tensor `copies` times."""
    folder.mkdir()
    shutil.copyfile(source / "config.json", folder / "config.json")
    tensors = load_file(source / "model.safetensors")
    repeated = {f"{copy}.{name}": x for copy in range(copies) for name, x in tensors.items()}
    save_file(repeated, folder / "model.safetensors")
    return folder


def _peak_memory(command: list[Any]) -> int:
    # A child's peak starts from its parent's size, so the parent must be a small process.
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return 1024 * int(subprocess.check_output([sys.executable, "-c", script, *command]))


def main() -> None:
    from huggingface_hub import snapshot_download

    commands = {command.__name__: command for command in (quality, speed, memory)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints")
    parser.add_argument("command", choices=commands)
    parser.add_argument("schemes", nargs="*", help=f"default: {', '.join(SCHEMES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="an interpreter that has it")
    arguments = parser.parse_args()
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    with tempfile.TemporaryDirectory() as scratch:
        commands[arguments.command](source, Path(scratch), arguments)


if __name__ == "__main__":
    main()
