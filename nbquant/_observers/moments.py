"""The sums that an `InputObserver` keeps."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbquant._backend.device import Device
from nbquant._backend.job import Array
from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32, FLOAT64, INT64
from nbquant._interop.algebra import algebra_of, column_squares
from nbquant._interop.arrays import check_same_device, take
from nbquant.cpu._device import HOST

#: Products are summed in float32 for so many rows, and from there on in float64.
_ROWS_AT_ONCE = 1 << 14
#: Outside these, the largest sum of squares is too near the ends of float32 even for that.
_MODERATE = (1e-20, 1e35)


@dataclass(frozen=True)
class Moments:
    """Its arrays never change, so observers share them."""

    device: Device
    #: That of the means.
    dtype: np.dtype
    count: int
    nonfinite: int
    #: float64, on the host.
    squares: np.ndarray
    #: On the device, as its library's widest float.
    products: Array | None

    def plus(self, other: Moments, name: str = "other") -> Moments:
        """Sums on the host follow the others to their device."""
        if other.squares.size != self.squares.size:
            raise ValueError(
                f"{name} must have {self.squares.size} features as before, not {other.squares.size}"
            )
        if not (self.device.is_host or other.device.is_host):
            check_same_device(name, other.device, self.device)
        device = self.device if other.device.is_host and not self.device.is_host else other.device
        products = None
        if self.products is not None:
            with (algebra := algebra_of(device)).settings():
                both = (algebra.of(device.fetch(m.products, m.device)) for m in (self, other))
                products = algebra.array(next(both) + next(both))
        dtype, counts = max(self.dtype, other.dtype), self.count + other.count
        skipped, squares = self.nonfinite + other.nonfinite, self.squares + other.squares
        return Moments(device, dtype, counts, skipped, squares, products)

    def mean_squares(self) -> Array:
        with np.errstate(over="ignore"):
            return self.device.upload((self.squares / self.count).astype(self.dtype))

    def mean_products(self) -> Array:
        with (algebra := algebra_of(self.device)).settings():
            return algebra.array(algebra.cast(algebra.of(self.products) / self.count, self.dtype))

    def arrays(self) -> dict[str, np.ndarray]:
        numbers = {
            "count": self.count,
            "nonfinite": self.nonfinite,
            "bits": 8 * self.dtype.itemsize,
        }
        arrays = {key: np.array(number, INT64) for key, number in numbers.items()}
        arrays["squares"] = self.squares.copy()
        if self.products is not None:
            arrays["products"] = self.device.download(self.products).astype(FLOAT64)
        return arrays

    def __reduce__(self) -> tuple[Any, ...]:
        """For Dask's workers."""
        return checked_moments, (self.arrays(), self.products is not None)


def moments_of(device: Device, x: Array, with_products: bool) -> Moments:
    """`x` is in C order."""
    with algebra_of(device).settings() if with_products else contextlib.nullcontext():
        return _moments_of(device, x, with_products)


def _moments_of(device: Device, x: Array, with_products: bool) -> Moments:
    x = x.reshape((rows := math.prod(x.shape[:-1]), x.shape[-1]))
    squares = column_squares(device, x)
    if not np.isfinite(squares).all():
        with (algebra := algebra_of(device)).settings():
            own = algebra.of(x)
            x = algebra.array(own[algebra.xp.isfinite(own).all(1)])
        squares = column_squares(device, x)
        if not np.isfinite(squares).all():
            raise ValueError("x must have squares that fit float64, and these overflow")
    products = _products(device, x, squares.max(initial=0)) if with_products else None
    count = x.shape[0]
    return Moments(device, COMPUTE_DTYPE[x.dtype], count, rows - count, squares, products)


def _products(device: Device, x: Array, largest: float) -> Array:
    with (algebra := algebra_of(device)).settings():
        dtype = COMPUTE_DTYPE[x.dtype] if _MODERATE[0] < largest < _MODERATE[1] else algebra.widest
        own, total = algebra.of(x), None
        for top in range(0, x.shape[0] or 1, _ROWS_AT_ONCE):
            part = algebra.gram(algebra.cast(own[top : top + _ROWS_AT_ONCE], dtype))
            total = algebra.cast(part, algebra.widest) if total is None else total + part
        return algebra.array(total)


def checked_moments(state: Mapping[str, Any], with_products: bool) -> Moments:
    """From the `arrays` of some `Moments`."""
    keys = ["count", "nonfinite", "bits", "squares", *["products"] * with_products]
    if set(state) != set(keys):
        raise ValueError(f"state must have the keys {keys}, not {list(state)}")
    taken = {key: take(f"state[{key!r}]", state[key]) for key in keys}
    arrays = {key: device.download(array) for key, (device, array) in taken.items()}
    for key, array in arrays.items():
        axes = {"squares": 1, "products": 2}.get(key, 0)
        shape, kinds = (arrays["squares"].size,) * axes, "f" if axes else "iu"
        if array.shape != shape or array.dtype.kind not in kinds:
            raise ValueError(
                f"state[{key!r}] must hold {'floats' if axes else 'an integer'} of shape {shape}, "
                f"not {array.dtype} of shape {array.shape}"
            )
        if not np.isfinite(array).all() or (axes < 2 and (array < 0).any()):
            raise ValueError(f"state[{key!r}] must be finite{' and 0 or more' * (axes < 2)}")
    count, nonfinite, bits = (int(arrays[key]) for key in keys[:3])
    sums = [arrays[key].astype(FLOAT64, order="C") for key in keys[3:]]
    dtype = FLOAT64 if bits > 32 else FLOAT32
    return Moments(HOST, dtype, count, nonfinite, sums[0], sums[1] if with_products else None)
