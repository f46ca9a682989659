"""Made torch_models.pt, which every release must open. Never write it again."""

from pathlib import Path

import torch
from torch import nn

import nbquant as nq
import nbquant.torch as nt


def inputs_of(name):
    if name == "dynamic":
        return torch.arange(12).reshape(3, 4)
    return torch.sin(torch.arange(2 * 2 * 6 * 6.0)).reshape(2, 2, 6, 6)


def saved_models():
    """Their weights are random, so only a loaded state gives the saved results."""
    tied = nn.Sequential(nn.Embedding(66, 40), nn.Linear(40, 40), nn.Linear(40, 66, bias=False))
    tied[2].weight = tied[0].weight
    weights = {"1": nq.NVFP4, "*": nq.Scheme("uint3", block=16, scale_format="float16")}
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2)
    prepared = nt.prepare(nn.Sequential(*layers))
    prepared(inputs_of("prepared"))
    dynamic = nt.quantize_model(tied, weights, activations=None)
    return {
        "dynamic": dynamic,
        "prepared": nt.freeze(prepared).eval(),
        "converted": nt.convert(prepared),
    }


if __name__ == "__main__":
    models = saved_models()
    content = {name: (m, m.state_dict(), m(inputs_of(name)).detach()) for name, m in models.items()}
    torch.save(content, Path(__file__).with_name("torch_models.pt"))
