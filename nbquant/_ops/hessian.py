"""`hessian=`: the mean outer product of a layer's inputs, and its factorization."""

from typing import Any

import numpy as np

from nbquant._arithmetic.feedback import Factor
from nbquant._backend.device import Device
from nbquant._backend.job import Array
from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32, FLOAT64, INT64
from nbquant._interop.algebra import Algebra, Matrix, algebra_of
from nbquant._interop.arrays import check_same_device, take_typed

#: Each column is damped by a share of its own importance, so that large ones do not drown others.
LEAST_DAMPING = 0.01
#: And by this share of the mean, for those that are dead.
_FLOOR = 1e-4
#: Each time that rounding leaves the matrix indefinite, the damping is ten times as large.
_ATTEMPTS = 3


class Hessian:
    """A checked matrix, which keeps its factors for the next layer that has the same inputs."""

    def __init__(self, device: Device, matrix: Array, damping: float = LEAST_DAMPING) -> None:
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"hessian must be a square matrix, not of shape {matrix.shape}")
        self._device, self._matrix, self._damping = device, matrix, damping
        self._factors: dict[np.dtype, Factor] = {}
        algebra = algebra_of(device)
        with algebra.settings():
            own = algebra.of(matrix)
            if not bool(algebra.xp.isfinite(own).all()):
                raise ValueError("hessian must be finite, and this one holds NaN or an infinity")
            self.importance = algebra.get(own.diagonal()).astype(FLOAT64)
        if (self.importance < 0).any():
            at = int(self.importance.argmin())
            raise ValueError(
                f"hessian must have no negative diagonal, not {self.importance[at]} at index {at}"
            )

    def check_fits(self, device: Device, x: Array) -> None:
        check_same_device("hessian", self._device, device)
        if x.shape[-1:] != self.importance.shape:
            raise ValueError(
                f"hessian must have a row and a column for each column of x, of shape {x.shape}, "
                f"not shape {self._matrix.shape}"
            )

    def factor(self, algebra: Algebra, dtype: np.dtype) -> Factor:
        if dtype not in self._factors:
            self._factors[dtype] = self._factored(algebra, dtype)
        return self._factors[dtype]

    def uncompensated_shares(self) -> np.ndarray:
        with (algebra := algebra_of(self._device)).settings():
            factor = self.factor(algebra, FLOAT32)
        pivots, damping, places = map(
            self._device.download, (factor.pivots, factor.damping, factor.places)
        )
        return pivots[places] / (self.importance / self._unit + damping[places])

    @property
    def _unit(self) -> float:
        return float(self.importance.max()) or 1.0

    def _factored(self, algebra: Algebra, dtype: np.dtype) -> Factor:
        columns = np.argsort(self.importance, kind="stable").astype(INT64)
        shares = self.importance[columns] / self._unit
        matrix = self._arranged(algebra, columns, dtype)
        for attempt in range(_ATTEMPTS):
            damping = 10**attempt * (self._damping * shares + _FLOOR * (shares.mean() or 1.0))
            lower = algebra.cholesky(matrix + algebra.xp.diag(algebra.put(damping.astype(dtype))))
            if lower is not None:
                roots = lower.diagonal()
                pivots = np.square(algebra.get(roots), dtype=FLOAT64)
                vectors = pivots, damping, columns, np.argsort(columns).astype(INT64)
                return Factor(algebra.array(lower / roots), *map(algebra.device.upload, vectors))
        raise ValueError("hessian must be positive semi-definite, as a mean of outer(x, x) is")

    def _arranged(self, algebra: Algebra, columns: np.ndarray, dtype: np.dtype) -> Matrix:
        """Symmetric, which changes no row's cost, and near 1, so that nothing overflows."""
        own, order = algebra.of(self._matrix), algebra.put(columns.astype(np.int32))
        root = self._unit**0.5
        halves = algebra.cast(own, np.promote_types(COMPUTE_DTYPE[self._matrix.dtype], dtype))
        halves = algebra.cast(halves[order] / root / (2 * root), dtype).T[order]
        return halves + halves.T


def damping_for(columns: int, rows: int) -> float:
    """The fewer rows were seen, the more of what their columns have in common is chance."""
    return max(LEAST_DAMPING, columns / rows)


class HasHessian:
    """What `hessian=` takes besides an array."""

    def _hessian(self) -> Hessian:
        raise NotImplementedError


def uncompensated_shares(inputs: HasHessian) -> np.ndarray:
    """For each column, how much of the cost of its rounding is left after error feedback."""
    return inputs._hessian().uncompensated_shares()  # noqa: SLF001


def checked_hessian(value: Any) -> Hessian | None:
    if isinstance(value, HasHessian):
        return value._hessian()  # noqa: SLF001
    return None if value is None else Hessian(*take_typed("hessian", value, COMPUTE_DTYPE))
