"""How much each column of a matrix counts in the search for its scales."""

import re
from collections.abc import Sequence

import numpy as np

import nbquant as nq
from nbquant.checkpoint._gguf import mixes
from nbquant.checkpoint._gguf.importance import Importance
from nbquant.checkpoint._gguf.plan import Choice
from nbquant.checkpoint._gguf.tensor_types import ROUNDED_TYPES
from nbquant.checkpoint._tensor import Tensor

_AFTER_A_NORM = re.compile(
    r"(blk\.[0-9]+\.(?:attn(?=_(?:q|k|v|qkv)\.)|ffn(?=_(?:up|gate)(?:_exps|_shexp)?\.)))"
)


class Weighting:
    """The importance file's figures where it has them, and otherwise a guess from the weights."""

    def __init__(self, tensors: Sequence[Tensor], mix: str, measured: Importance | None) -> None:
        self._tensors = {tensor.name: tensor for tensor in tensors}
        self._heads = mixes.heads_of(tensors)
        self._mix, self._measured = mix, measured.entries if measured else {}

    def importance(self, choice: Choice, expert: int, matrix: np.ndarray) -> np.ndarray | None:
        name, columns = choice.tensor.name, matrix.shape[1]
        if name in self._measured:
            return self._measured[name].reshape(-1, columns)[expert]
        # The mixes that are named after these types keep ggml's bytes.
        if choice.type in ROUNDED_TYPES and self._mix in ROUNDED_TYPES:
            return None
        # Large inputs tend to follow a norm's large gains, and to meet a matrix's largest weights.
        lowest, highest = nq.minmax(matrix, axis=1)
        peaks = np.maximum(-lowest, highest)
        return _relative_squares([peaks]) + _relative_squares(self._norm_before(name, columns))

    def _norm_before(self, name: str, columns: int) -> list[np.ndarray]:
        """The gain and any bias of the norm whose result the matrix multiplies, if there is one."""
        if name in self._heads:
            norm = "output_norm"
        elif match := _AFTER_A_NORM.match(name):
            norm = f"{match[1]}_norm"
        else:
            return []
        found = (self._tensors.get(f"{norm}.{part}") for part in ("weight", "bias"))
        return [t.read() for t in found if t and t.is_float and t.shape == (columns,)]


def _relative_squares(vectors: list[np.ndarray]) -> np.ndarray:
    """Their sum of squares, scaled to a mean of 1. Bad values are left for the encoder to name."""
    with np.errstate(all="ignore"):
        squares = np.sum(np.square(vectors, dtype=np.float64), 0)
        return np.nan_to_num(squares / squares.mean(), nan=1, posinf=1)
