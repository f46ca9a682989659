"""Embeddings and bags of 8 bits, on a table that is far larger than the cache."""

import copy
from pathlib import Path

import torch
from torch import nn
from torch.ao import quantization as ao

import nbquant.torch as nt
from benchmarks.commands import print_row
from benchmarks.torch_models.common import FLOAT, Models, megabytes, print_header, print_race

_ROWS, _WIDTH = 1_000_000, 128
_INDICES = torch.randint(_ROWS, (2048, 32), generator=torch.manual_seed(0))
_BAGS = _INDICES.flatten(), torch.arange(0, _INDICES.numel(), _INDICES.shape[1])


def models() -> Models:
    model = nn.ModuleList([nn.Embedding(_ROWS, _WIDTH), nn.EmbeddingBag(_ROWS, _WIDTH, mode="sum")])
    kinds = dict.fromkeys((nn.Embedding, nn.EmbeddingBag), ao.float_qparams_weight_only_qconfig)
    theirs = ao.quantize_dynamic(copy.deepcopy(model), kinds)
    return {"nbquant": nt.quantize_model(model), "torch.ao": theirs, FLOAT: model}


def print_times(models: Models, rounds: int) -> None:
    print_header(f"A table of {_ROWS:,} x {_WIDTH}", "ms", *list(models)[1:])
    print_race("8,192 rows", models, lambda model: model[0](_BAGS[0][:8192]), rounds)
    print_race("2,048 bags of 32", models, lambda model: model[1](*_BAGS), rounds)


def print_errors(models: Models, folder: Path) -> None:
    expected = models[FLOAT][1](*_BAGS)
    print_header("Its bags", "MB", "Error")
    for name, (_, bag) in models.items():
        print_row(name, megabytes(bag), f"{(bag(*_BAGS) - expected).norm() / expected.norm():.2%}")
