"""The Hadamard transform, beside its peers and, on a large array, beside a copy."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import nbquant as nq
from benchmarks.checks import close
from benchmarks.data import as_torch, normal
from benchmarks.hadamard import by_matmul
from benchmarks.harness import Case, Contest, Peer
from benchmarks.suites.bandwidth import SHAPE, against_copy


def cases() -> Iterator[Case]:
    for block in (32, 128, 4096):
        yield Case(f"Hadamard, blocks of {block:,}", 1, partial(beside_peers, block))
    for block, dtype in (32, "float32"), (128, "bfloat16"), (4096, "float32"), (16384, "float32"):
        name = f"Hadamard, blocks of {block:,}, large {dtype}"
        yield Case(name, 0.6, partial(against_copy, partial(_seeded_call, block, dtype)))


def beside_peers(block: int) -> Contest:
    """fht_cpu does not scale its result, which is left to the check."""
    x, check = normal(), close(noise=1e-5)
    peers = {"torch matmul": Peer(by_matmul(as_torch(x), block), check)}
    if find_spec("fht_cpu"):
        from fht_cpu import fht

        blocks = x.reshape(-1, block)
        peers["fht_cpu"] = Peer(
            partial(fht, blocks, out=np.empty_like(blocks)),
            lambda ours, theirs: check(ours, theirs.reshape(x.shape) * block**-0.5),
        )
    return Contest(partial(nq.hadamard, x, block), peers)


def _seeded_call(block: int, dtype: str) -> tuple[Any, ...]:
    return partial(nq.hadamard, seed=0), normal(SHAPE, dtype).reshape(-1, block), block
