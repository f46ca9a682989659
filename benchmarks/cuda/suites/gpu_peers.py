"""Each operation beside torch's operator, and its formula with and without `torch.compile`."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.cuda.operations import WITH_PEERS, data, waited_for
from benchmarks.harness import Case, Contest


def cases(
    place: str = "cuda", sizes: tuple[int, ...] = (1 << 20, 1 << 24, 1 << 28)
) -> Iterator[Case]:
    for size in sizes:
        for name in WITH_PEERS:
            yield Case(f"{name}, {size >> 20}M", 1, partial(_against_torch, name, size, place))


def _against_torch(name: str, size: int, place: str) -> Contest:
    operation, peers = WITH_PEERS[name](data(size, place)), {}
    if operation.builtin:
        peers["torch"] = operation.builtin
    if operation.formula:
        torch.compiler.reset()
        peers["torch eager"] = operation.formula
        peers["torch.compile"] = torch.compile(operation.formula)
    waited = {peer: waited_for(call, place) for peer, call in peers.items()}
    return Contest(waited_for(operation.ours, place), waited)
