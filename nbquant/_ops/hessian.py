"""`hessian=`: the mean outer product of a layer's inputs, and its factorization."""

import math
from typing import Any, NamedTuple

import numpy as np

from nbquant._arithmetic.feedback import TILE, ToColumns, pitch_for
from nbquant._backend.device import Device
from nbquant._backend.job import Array
from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32, FLOAT64, INT64
from nbquant._interop.algebra import Algebra, Matrix, algebra_of, column_squares
from nbquant._interop.arrays import check_same_device, take_typed

#: Each column is damped by a share of its own importance, so that large ones do not drown others.
_LEAST_DAMPING = 0.01
#: And by this share of the mean, for those that are dead.
_FLOOR = 1e-4
#: With fewer rows than columns, a column can be idle by chance. So each is also taken to have had
#: the median importance in this many more rows.
_SUPPOSED_ROWS = 8
#: Each time that rounding leaves the matrix indefinite, the damping is ten times as large.
_ATTEMPTS = 3


class Factor(NamedTuple):
    """Of a damped Hessian, whose columns are in order of rising importance."""

    #: Cholesky's, in C order.
    lower: Array
    #: What was added to the diagonal, as float64.
    damping: Array
    #: The weight's column at each place, and the inverse of that. Both are int64.
    columns: Array
    places: Array
    #: Where each tile starts. Those come first that hold the most of a row's cost for their size.
    richest_tiles: list[int]


class Hessian:
    """A checked matrix, which keeps its factors for the next layer that has the same inputs."""

    def __init__(self, device: Device, matrix: Array, rows: float = math.inf) -> None:
        """The fewer `rows` it is the mean of, the more of what its columns share is chance."""
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"hessian must be a square matrix, not of shape {matrix.shape}")
        self._device, self._matrix = device, matrix
        self._damping = max(_LEAST_DAMPING, matrix.shape[0] / rows)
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
        self._supposed = 0.0
        if rows < self.importance.size and self.importance.any():
            self._supposed = np.median(self.importance[self.importance > 0]) * _SUPPOSED_ROWS / rows
            self.importance += self._supposed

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
            pivots = np.square(algebra.get(algebra.of(factor.lower).diagonal()), dtype=FLOAT64)
        damping, places = map(self._device.download, (factor.damping, factor.places))
        diagonal = (self.importance - self._supposed) / self._unit
        return pivots[places] / (diagonal + damping[places])

    @property
    def _unit(self) -> float:
        """The largest importance, unless the inverse of that would overflow or lose bits."""
        least = 4 * float(np.finfo(COMPUTE_DTYPE[self._matrix.dtype]).smallest_normal)
        return min(max(float(self.importance.max()) or 1.0, least), 1 / least)

    def _factored(self, algebra: Algebra, dtype: np.dtype) -> Factor:
        columns = np.argsort(self.importance, kind="stable").astype(INT64)
        shares = self.importance[columns] / self._unit
        order = columns, np.argsort(columns).astype(INT64)
        matrix = self._arranged(algebra, *order, dtype)
        for attempt in range(_ATTEMPTS):
            damping = 10**attempt * (self._damping * shares + _FLOOR * (shares.mean() or 1.0))
            lower = algebra.cholesky(matrix, damping.astype(dtype))
            if lower is not None:
                lower, vectors = algebra.array(lower), map(algebra.device.upload, (damping, *order))
                return Factor._make((lower, *vectors, _richest_tiles(algebra.device, lower)))
        raise ValueError("hessian must be positive semi-definite, as a mean of outer(x, x) is")

    def _arranged(
        self, algebra: Algebra, columns: np.ndarray, places: np.ndarray, dtype: np.dtype
    ) -> Matrix:
        """Symmetric, which changes no row's cost, and near 1, so that nothing overflows."""
        device, width, on_device = algebra.device, columns.size, algebra.device.upload(places)
        wide = np.promote_types(COMPUTE_DTYPE[self._matrix.dtype], dtype)

        def turned(x: Array, dtype: np.dtype) -> Matrix:
            y = device.empty((width, pitch := pitch_for(width)), dtype)
            device.run_items(ToColumns(dtype), width, width, x, y, on_device, (pitch, width))
            return algebra.of(y)[:, :width]

        own = algebra.cast(algebra.of(self._matrix)[algebra.put(columns.astype(np.int32))], wide)
        mirrored = turned(device.dense(self._matrix), wide)
        own *= 0.5 / self._unit
        mirrored *= 0.5 / self._unit
        own += mirrored
        del mirrored
        return turned(algebra.array(own), dtype)


def _richest_tiles(device: Device, lower: Array) -> list[int]:
    starts = np.arange(0, width := lower.shape[0], TILE)
    yields = np.add.reduceat(column_squares(device, lower), starts) / (width - starts)
    return starts[np.argsort(-yields, kind="stable")].tolist()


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
