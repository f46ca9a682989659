"""`InputObserver`: what a layer's inputs say about the columns of its weight."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Mapping
from typing import Any, Self

from nbquant._base import checks
from nbquant._base.eager import eager
from nbquant._base.typing import Operand
from nbquant._interop.arrays import Source, lazy_version
from nbquant._observers.moments import Moments, checked_moments, moments_of
from nbquant._ops.hessian import HasHessian, Hessian


class InputObserver(HasHessian):
    """Gathers the `importance` of each input feature of a layer and, if asked, their `hessian`.

    Pass the observer itself as `hessian=`. It then keeps the factorization for every weight that
    has these inputs, and damps it by how few rows it has seen.

    >>> stats = nq.InputObserver(hessian=True).update([[1.0, 2.0], [3.0, 0.0]])
    >>> stats.importance.tolist(), stats.hessian.tolist()
    ([5.0, 2.0], [[5.0, 1.0], [1.0, 2.0]])
    """

    def __init__(self, hessian: bool = False) -> None:
        self._has_hessian = checks.flag("hessian", hessian)
        #: One for each process, since a fork can inherit a lock that is held.
        self._locks: dict[int, threading.Lock] = {}
        self.reset()

    def reset(self) -> Self:
        """Forgets everything that was observed."""
        return self._holding(None)

    @eager
    def update(self, x: Operand) -> Self:
        """Takes in a batch, whose last axis has the features. Returns the observer.

        A row with a NaN or an infinity is skipped, with a warning, and counted in `nonfinite`. On a
        GPU it waits for the device. Threads may share an observer.

        Raises `ValueError` if `x` has another number of features than before.
        """
        if lazy := lazy_version(x):
            batch = lazy.reduce_rows(
                functools.partial(_moments, self._has_hessian), Moments.plus, x
            )
        else:
            batch = _moments(self._has_hessian, x)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            total = batch if self._moments is None else self._moments.plus(batch, "x")
            if batch.nonfinite:
                message = f"InputObserver skipped {batch.nonfinite} rows that are not finite"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            return self._holding(total)

    @property
    def count(self) -> int:
        """How many rows were taken in."""
        return 0 if self._moments is None else self._moments.count

    @property
    def nonfinite(self) -> int:
        """How many rows were skipped."""
        return 0 if self._moments is None else self._moments.nonfinite

    @property
    @eager
    def importance(self) -> Any:
        """The mean of `x**2` for each feature: float32, or float64 if any batch was.

        Raises `ValueError` before any finite row.
        """
        moments = self._seen()
        return moments.device.export(moments.mean_squares())

    @property
    @eager
    def hessian(self) -> Any:
        """The mean of `outer(x, x)`, like `importance`. It needs `hessian=True`."""
        moments = self._seen(with_hessian=True)
        return moments.device.export(moments.mean_products())

    @eager
    def merge(self, other: InputObserver) -> Self:
        """A new observer that has seen the data of both.

        Raises `TypeError` if `other` has another class, and `ValueError` if it has other options.
        """
        checks.instance("other", other, type(self))
        if other._has_hessian != self._has_hessian:
            raise ValueError(f"other must be set up like {self!r}, not {other!r}")
        first, second = self._moments, other._moments
        both = first.plus(second) if first and second else first or second
        return type(self)(self._has_hessian)._holding(both)  # noqa: SLF001

    def state_dict(self) -> dict[str, Any]:
        """What was observed, as new NumPy arrays. It is empty before the first update."""
        return {} if self._moments is None else self._moments.arrays()

    @eager
    def load_state_dict(self, state: Mapping[str, Any]) -> Self:
        """Replaces what was observed with the `state_dict` of an observer like this one."""
        if not checks.instance("state", state, Mapping):  # type: ignore[type-abstract]
            return self.reset()
        return self._holding(checked_moments(state, self._has_hessian))

    def _holding(self, moments: Moments | None) -> Self:
        self._moments = moments
        self._factored: tuple[Moments, Hessian] | None = None
        return self

    def _seen(self, with_hessian: bool = False) -> Moments:
        if with_hessian and not self._has_hessian:
            raise ValueError("the observer has no Hessian: make it with hessian=True")
        if self._moments is None or not self._moments.count:
            raise ValueError("the observer must see data first: it has had no finite row")
        return self._moments

    def _hessian(self) -> Hessian:
        moments, factored = self._seen(with_hessian=True), self._factored
        if factored is None or factored[0] is not moments:
            hessian = Hessian(moments.device, moments.mean_products(), moments.count)
            factored = self._factored = moments, hessian
        return factored[1]

    def __getstate__(self) -> dict[str, Any]:
        return {"hessian": self._has_hessian, "state": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        InputObserver.__init__(self, state["hessian"])
        self.load_state_dict(state["state"])

    def __repr__(self) -> str:
        return f"{type(self).__name__}(hessian={self._has_hessian})"


def _moments(with_products: bool, x: Any) -> Moments:
    source = Source("x", x, keep_order=False)
    if not source.array.ndim:
        raise ValueError("x must have at least one axis, for the features, not shape ()")
    return moments_of(source.device, source.array, with_products)
