"""`quantize_model` beside `quantize_dynamic`."""

from pathlib import Path

import torch
import transformers
from torch import nn
from torch.ao import quantization as ao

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

NAME = "distilbert/distilbert-base-uncased"


def models() -> Models:
    model = transformers.AutoModel.from_pretrained(NAME).eval()
    return {
        "nbquant": nt.quantize_model(model),
        "torch.ao": ao.quantize_dynamic(model, {nn.Linear}),
        "torch.ao per channel": ao.quantize_dynamic(
            model, {nn.Linear: ao.per_channel_dynamic_qconfig}
        ),
        FLOAT: model,
    }


def print_times(models: Models, rounds: int) -> None:
    print_header("DistilBERT, tokens", "ms", *list(models)[1:])
    for length in 16, 128, 512:
        tokens = torch.randint(1000, 30_000, (1, length), generator=torch.manual_seed(0))
        print_race(str(length), models, lambda model, tokens=tokens: model(tokens), rounds)


def print_errors(models: Models, folder: Path) -> None:
    """The float head of the masked language model turns each one's states into predictions."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    passages = texts.news(folder).splitlines()[:200]
    tokens = tokenizer(passages, truncation=True, max_length=128).input_ids
    tokens = torch.tensor([own for own in tokens if len(own) == 128][:32])
    tokens[:, 4::8] = tokenizer.mask_token_id
    head = transformers.AutoModelForMaskedLM.from_pretrained(NAME).eval()
    head = nn.Sequential(
        head.vocab_transform, head.activation, head.vocab_layer_norm, head.vocab_projector
    )
    with_float_tables = nt.quantize_model(models[FLOAT], ignore="embeddings")
    models = {
        "nbquant": models["nbquant"],
        "nbquant, embeddings ignored": with_float_tables,
    } | models
    states = {
        name: torch.cat([model(own[None])[0] for own in tokens]) for name, model in models.items()
    }
    print_header("DistilBERT", "MB", "Error of the states", "KL")
    for name, model in models.items():
        error = (states[name] - states[FLOAT]).norm() / states[FLOAT].norm()
        kl = divergence(*(head(states[each][:, 4::8]) for each in (FLOAT, name)))
        print_row(name, megabytes(model), f"{error:.1%}", f"{kl:.4f}")
