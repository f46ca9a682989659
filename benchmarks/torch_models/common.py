"""What the comparisons of models share. The first model of each is ours, and the last is float."""

import io
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.commands import print_row
from benchmarks.harness import Case, Contest, measure
from benchmarks.tables import ratio_text

Models = dict[str, nn.Module]
FLOAT = "float32"


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" + "|--:" * (len(cells) - 1) + "|")


def print_race(name: str, models: Models, run: Callable[[Any], Any], rounds: int) -> None:
    """Our milliseconds, and each other model's time over ours. Their errors are measured apart."""
    ours, *others = (partial(run, model) for model in models.values())
    contest = Contest(ours, dict(zip(list(models)[1:], others, strict=True)))
    result = measure(Case(name, 0, lambda: contest), rounds)
    print_row(
        name, f"{1e3 * result.seconds['nbquant']:.4g}", *map(ratio_text, result.ratios.values())
    )


def megabytes(model: nn.Module) -> str:
    torch.save(model.state_dict(), file := io.BytesIO())
    return f"{file.tell() / 1e6:.1f}"


def divergence(expected: Iterable[Tensor], logits: Iterable[Tensor]) -> float:
    """The mean KL divergence of the predictions, for batches of one size."""
    pairs = ((p.log_softmax(-1), q.log_softmax(-1)) for p, q in zip(expected, logits, strict=True))
    return torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs]).mean().item()
