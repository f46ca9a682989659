"""The layouts whose scales are searched for, beside ggml's searches and decoders."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import nbquant as nq
from benchmarks import ggml
from benchmarks.data import SHAPE, normal
from benchmarks.harness import Case, Contest, MismatchError, Peer
from benchmarks.suites.formats import gguf_decode

_TARGETS = {"q2_k": 10, "q3_k": 3, "q4_k": 15, "q5_k": 15, "q6_k": 8, "iq4_nl": 15, "iq4_xs": 15}
#: Both libraries search for these only with importance. ggml never does for `q8_0`.
_ROUNDED = ("q4_0", "q4_1", "q5_0", "q5_1")
_ROUNDS = 5


def cases() -> Iterator[Case]:
    for layout, target in _TARGETS.items():
        yield Case(f"{layout} encode", target, partial(search, layout, False), rounds=_ROUNDS)
    for layout, target in (_TARGETS | dict.fromkeys(_ROUNDED, 1)).items():
        name = f"{layout} encode with importance"
        yield Case(name, target, partial(search, layout, True), rounds=_ROUNDS)
    for layout in _TARGETS:
        yield Case(f"{layout} decode", 1.5, partial(gguf_decode, layout))


def search(layout: str, has_importance: bool) -> Contest:
    """Two searches give different bytes, so the check is that ours did no less of the job."""
    x, spread = normal(), np.exp(normal(SHAPE[1:], seed=1))
    importance = spread if has_importance else None

    def error(data: np.ndarray) -> float:
        squares = ((ggml.decode(data, layout) - x) ** 2).sum(0, np.float64)
        return np.average(squares, weights=importance)

    def check(ours: np.ndarray, theirs: np.ndarray) -> None:
        if (ratio := error(ours) / error(theirs)) > 1:
            raise MismatchError(f"our squared error is {ratio:.4f} times ggml's")

    peer = Peer(partial(ggml.encode, x, layout, importance), check)
    return Contest(partial(nq.encode, x, layout, importance=importance), {"ggml": peer})
