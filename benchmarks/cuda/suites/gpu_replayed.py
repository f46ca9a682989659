"""Calls replayed from a CUDA graph, as are the peer's, which leaves only the GPU's own time."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.cuda.operations import CALLS, WITH_PEERS, data
from benchmarks.harness import Call, Case, Contest

#: In these, one side or the other waits for the GPU, which a graph cannot record.
_WAITING = ("learnable backward", "histogram observer update", "pack 4 bits", "embedding bag")


def cases(place: str = "cuda", sizes: tuple[int, ...] = (1 << 20, 1 << 24)) -> Iterator[Case]:
    for size in sizes:
        for name in WITH_PEERS:
            if name not in _WAITING:
                yield Case(f"{name}, {size >> 20}M", 1, partial(_against_torch, name, size, place))


class _Replay:
    def __init__(self, call: Call) -> None:
        # The graph has only the addresses of the inputs, which `call` keeps alive.
        self._call, self._graph = call, torch.cuda.CUDAGraph()
        call()
        with torch.cuda.graph(self._graph):
            for _ in range(CALLS):
                call()

    def __call__(self) -> None:
        self._graph.replay()
        torch.cuda.synchronize()


def _against_torch(name: str, size: int, place: str) -> Contest:
    operation = WITH_PEERS[name](data(size, place))
    if operation.formula:
        torch.compiler.reset()
        peers = {"torch.compile": _Replay(torch.compile(operation.formula))}
    else:
        peers = {"torch": _Replay(operation.builtin)}
    return Contest(_Replay(operation.ours), peers)
