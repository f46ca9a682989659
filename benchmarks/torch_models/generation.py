"""A language model with int4 weights, beside float32. Memory is measured on Linux only."""

import copy
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.ao import quantization as ao

import nbquant as nq
import nbquant.torch as nt
from benchmarks import texts
from benchmarks.commands import print_row
from benchmarks.torch_models.common import (
    FLOAT,
    Models,
    divergence,
    megabytes,
    print_header,
    print_race,
)

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT, _NEW = 16, 64


def models() -> Models:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    return {
        "nbquant int4": nt.quantize_model(
            model, nq.Scheme("int4", block=64, scale_format="float16")
        ),
        "nbquant int8": nt.quantize_model(model),
        "torch.ao int8": ao.quantize_dynamic(model, {nn.Linear}),
        FLOAT: model,
    }


def generate(model: Any) -> None:
    prompt = torch.arange(1000, 1000 + _PROMPT)[None]
    options = {"max_new_tokens": _NEW, "min_new_tokens": _NEW, "do_sample": False}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)


def print_times(models: Models, rounds: int) -> None:
    print_header("SmolLM2-135M", "ms", *list(models)[1:])
    print_race(f"{_NEW} tokens after {_PROMPT}", models, generate, rounds // 2)
    compiled = {name: _compiled(models[name]) for name in (next(iter(models)), FLOAT)}
    print_header("SmolLM2-135M, compiled", "ms", FLOAT)
    print_race(f"{_NEW} tokens after {_PROMPT}", compiled, generate, rounds // 2)


def _compiled(model: Any) -> Any:
    model = copy.deepcopy(model)
    model.generation_config.cache_implementation = "static"
    model.forward = torch.compile(model.forward, fullgraph=True, dynamic=False)
    return model


def print_errors(models: Models, folder: Path) -> None:
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(texts.news(folder)[:20_000]).input_ids
    windows = torch.tensor(tokens[: 8 * 256]).reshape(8, 1, 256)
    expected = [models[FLOAT](window).logits for window in windows]
    print_header("SmolLM2-135M", "MB", "Resident MB", "KL")
    for name, model in models.items():
        kl = divergence(expected, (model(window).logits for window in windows))
        print_row(name, megabytes(model), _resident(model, folder / "model.pt"), f"{kl:.4f}")


def _resident(model: nn.Module, path: Path) -> str:
    """Of a new process that has loaded the model, and has generated."""
    torch.save(model, path)
    command = [sys.executable, "-m", __name__, path]
    status = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return f"{int(re.search(r'VmRSS:.*?([0-9]+)', status)[1]) * 1024 / 1e6:.0f}"


if __name__ == "__main__":
    loaded = torch.load(sys.argv[1], weights_only=False)
    generate(loaded)
    print(Path("/proc/self/status").read_text())
