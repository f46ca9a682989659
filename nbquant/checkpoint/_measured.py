"""What running a model on text tells of one of its matrices. None of this needs torch."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import nbquant as nq
from nbquant._base.typing import LayoutName
from nbquant._interop.arrays import take
from nbquant.checkpoint._tensor import Tensor

#: Error feedback holds some float copies of so many values, and reads its Hessian once for them.
CALIBRATED_SLAB = 1 << 23


def expert_name(stack: str, expert: int) -> str:
    """For a matrix of a stack that has no layers of its own."""
    return f"{stack}[{expert}]"


def matrix_names(tensor: Tensor) -> list[str]:
    """Those under which its matrices are measured."""
    if len(tensor.shape) == 3:
        return [expert_name(tensor.name, expert) for expert in range(tensor.shape[0])]
    return [tensor.name]


@dataclass(frozen=True)
class LayerInputs:
    """Quantizes a matrix for the least error on what it multiplies. All arrays are NumPy's."""

    #: None if it multiplied nothing. Its ranges are then searched with all columns alike.
    observer: nq.InputObserver | None = None
    #: Brings a matrix to the observer's device.
    upload: Callable[[np.ndarray], Any] = np.asarray
    #: Whether the matrix has a row for each input, as that of a Conv1D has.
    is_transposed: bool = False

    def quantize(self, matrix: np.ndarray, scheme: nq.Scheme) -> tuple[np.ndarray, nq.QParams]:
        """`scheme` has a scale for each row, group of a row, or square tile."""
        if self.is_transposed:
            matrix, scheme = np.ascontiguousarray(matrix.T), _transposed(scheme)
        codes, qp = nq.quantize_dynamic(self.upload(matrix), scheme, **self._guides(matrix))
        # A copy of qparams is on the host.
        codes, qp = _downloaded(codes), copy.copy(qp)
        return (np.ascontiguousarray(codes.T), qp.T) if self.is_transposed else (codes, qp)

    def encode(self, matrix: np.ndarray, layout: LayoutName) -> np.ndarray:
        """`matrix` has a row for each output, however the source has it."""
        guides, height = self._guides(matrix), max(1, CALIBRATED_SLAB // matrix.shape[1])
        slabs = (self.upload(matrix[top:][:height]) for top in range(0, len(matrix), height))
        return np.concatenate([_downloaded(nq.encode(slab, layout, **guides)) for slab in slabs])

    def _guides(self, matrix: np.ndarray) -> dict[str, Any]:
        if self.observer is None:
            return {"importance": np.ones(matrix.shape[1])}
        return {"hessian": self.observer}


@dataclass(frozen=True)
class Sensitivity:
    """A sample of a matrix's rows, from which to foresee what quantizing all of it would cost."""

    rows: np.ndarray
    #: For each of their values, the KL divergence that a squared error of 1 stands for.
    prices: np.ndarray
    importance: np.ndarray

    def kl_in(self, kind: nq.Scheme | LayoutName) -> float:
        if isinstance(kind, nq.Scheme):
            restored = nq.fake_quantize_dynamic(self.rows, kind, importance=self.importance)
        else:
            restored = nq.decode(nq.encode(self.rows, kind, importance=self.importance), kind)
        return float(np.sum(self.prices * np.square(restored - self.rows), dtype=np.float64))


def _transposed(scheme: nq.Scheme) -> nq.Scheme:
    if scheme.block is None:
        return scheme.replace(axis=1)
    return scheme.replace(block=(scheme.block, 1)) if isinstance(scheme.block, int) else scheme


def _downloaded(result: Any) -> np.ndarray:
    device, array = take("a result", result)
    return device.download(array)
