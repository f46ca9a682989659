"""Turns whatever a caller passes into arrays that kernels can use, and results back."""

import sys
from collections import UserList, deque
from collections.abc import Collection
from typing import Any, Self

import numpy as np

from nbquant._backend.device import Device
from nbquant._backend.job import Array, from_memory_order, is_dense, memory_order
from nbquant._backend.planner import Planner, Slot
from nbquant._base import checks
from nbquant._base.blocks import Granularity, Grid, Order, Shape, grid_of
from nbquant._base.checks import is_instance
from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32, FLOAT64, INT64, UINT8, is_small_float
from nbquant._interop.frameworks import check_not_copied, library_of
from nbquant.cpu._device import HOST

_NESTINGS = (list, tuple, deque, UserList)
_PYTHON_NUMBERS = frozenset({bool, int, float})
#: NumPy's limit.
_MOST_AXES = 64


def take(name: str, value: Any, list_dtype: np.dtype | None = None) -> tuple[Device, Array]:
    """The device that `value` lives on, and a view of it there.

    Python numbers, and lists of them, become `list_dtype` if it is given.
    """
    if type(value) is np.ndarray:
        return HOST, value
    if library := library_of(value):
        return library.take(name, value)
    if lazy_version(value):
        raise TypeError(f"{name} must be in memory here, not a Dask array: compute it first")
    items = _with_items_taken(name, value) if isinstance(value, _NESTINGS) else value
    try:
        array = np.asanyarray(items)
    except ValueError as error:
        kind = type(value).__name__
        reason = "pass its codes and its qparams" if hasattr(value, "qparams") else error
        raise ValueError(f"{name} must be a rectangular array, not this {kind}: {reason}") from None
    if type(array) is not np.ndarray:
        # Other libraries have masked subclasses of their own.
        if hasattr(array, "mask"):
            raise TypeError(f"{name} must not be a masked array: fill it first")
        array = np.asarray(array)
    is_python = isinstance(value, int | float | list | tuple | range)
    if is_python and list_dtype is not None and (array.dtype.kind in "iu" or array.size == 0):
        array = array.astype(list_dtype)
    return HOST, array


def _with_items_taken(name: str, items: Any, depth: int = 1) -> Any:
    """A nested list whose arrays were checked. NumPy would drop masks, and trust any tensor."""
    if _PYTHON_NUMBERS.issuperset(map(type, items)):
        return items
    if depth > _MOST_AXES:
        raise ValueError(f"{name} must have at most {_MOST_AXES} axes")

    def taken(item: Any) -> Any:
        if isinstance(item, int | float | np.generic):
            return item
        if isinstance(item, _NESTINGS):
            return _with_items_taken(name, item, depth + 1)
        device, array = take(f"an item of {name}", item)
        if not device.is_host:
            raise ValueError(f"an item of {name} must be on the CPU, not on {device.name}")
        return array

    return [taken(item) for item in items]


def lazy_version(value: Any) -> Any:
    """The module that knows the chunks of `value` if it is a Dask array, else None."""
    if type(value) is np.ndarray or "dask.array" not in sys.modules:
        return None
    if is_instance(value, "dask.array", "Array"):
        from nbquant._interop import dask

        return dask
    return None


def take_typed(name: str, value: Any, dtypes: Collection[np.dtype]) -> tuple[Device, Array]:
    """Like `take`, for an array of one of `dtypes`, which comes back in native byte order."""
    if type(value) is np.ndarray and value.dtype in dtypes:
        return HOST, value
    if library := library_of(value):
        device, array = library.take(name, value)
    else:
        device, array = take(name, value, FLOAT64 if FLOAT64 in dtypes else INT64)
    if array.dtype in dtypes:
        return device, array
    if not array.dtype.isnative and array.dtype.newbyteorder("=") in dtypes:
        return device, array.astype(array.dtype.newbyteorder("="))
    if INT64 in dtypes and array.dtype.name in ("int2", "uint2", "int4", "uint4"):
        return device, array.astype(np.int8)
    is_list = isinstance(value, list | tuple) and array.dtype == INT64
    if is_list and UINT8 in dtypes and (array == array.astype(UINT8)).all():
        return device, array.astype(UINT8)
    found = type(value).__name__ if array.dtype.kind in "OUS" else array.dtype
    allowed = ", ".join(dtype.name for dtype in dtypes)
    raise TypeError(f"{name} must be an array of {allowed}, not {found}")


def check_same_device(name: str, device: Device, expected: Device) -> None:
    if device.name != expected.name:
        raise ValueError(f"{name} must be on {expected.name} like the input, not on {device.name}")


def export_copy(device: Device, array: Array) -> Any:
    """For an array that its owner keeps: most libraries have no read-only arrays."""
    return device.export(device.clone(array))


def result_dtype(dtype: Any, out: Any) -> np.dtype:
    """The dtype of real results: the one asked for, else that of `out`, else float32."""
    if dtype is None and out is None:
        return FLOAT32
    if dtype is None:
        like = take("out", out)[1].dtype if hasattr(out, "dtype") else FLOAT32
        dtype = like if like in COMPUTE_DTYPE else FLOAT32
    return checks.dtype("dtype", dtype, COMPUTE_DTYPE)


def per_block(values: Array, grid: Grid, order: Order, *each: int) -> Array:
    """A value (or `each` values) for each block in memory order, viewed in a scale's shape."""
    if order is not None:
        order = (*order, *range(len(order), len(order) + len(each)))
        shape = (*grid.block_shape, *each)
        values = from_memory_order(values.reshape(tuple(shape[axis] for axis in order)), order)
    return values.reshape((*grid.scale_shape, *each))


def plan_per_block(planner: Planner, values: Slot, grid: Grid, order: Order) -> Slot:
    """`per_block` in a routine, which takes no time for an array of the right shape in C order."""
    if order is None and values.shape == grid.scale_shape:
        return values
    like = Slot(values.index, grid.scale_shape, values.dtype)
    return planner.later(lambda _, array: per_block(array, grid, order), values, like=like)


class Source:
    """The main input of a call. It decides the device, the memory order and the result's type."""

    __slots__ = ("_destination", "_inputs", "array", "device", "order")

    def __init__(
        self,
        name: str,
        value: Any,
        dtypes: Collection[np.dtype] = COMPUTE_DTYPE,
        keep_order: bool = True,
        dense: bool = True,
    ) -> None:
        """`keep_order=False` asks for C order. `dense=False` leaves any copy to the caller."""
        self._adopt(*take_typed(name, value, dtypes), keep_order, dense)

    @classmethod
    def around(cls, device: Device, array: Array) -> Self:
        """For an input that was already taken."""
        source = cls.__new__(cls)
        source._adopt(device, array, True, True)  # noqa: SLF001
        return source

    def _adopt(self, device: Device, array: Array, keep_order: bool, dense: bool) -> None:
        self.device = device
        self.order: Order = None
        if dense and not array.flags.c_contiguous:
            self.order = memory_order(array) if keep_order else None
            array = self.device.dense(array, self.order)
        self.array = array
        self._inputs = [array]

    @property
    def compute_dtype(self) -> np.dtype:
        return COMPUTE_DTYPE[self.array.dtype]

    def grid(self, granularity: Granularity, indexed: bool = False) -> Grid:
        return grid_of(self.array.shape, granularity, self.order, indexed)

    def companion(self, name: str, value: Any, dtypes: Collection[np.dtype]) -> Array:
        """Another input of the same shape, in the same memory order."""
        device, array = take_typed(name, value, dtypes)
        check_same_device(name, device, self.device)
        if array.shape != self.array.shape:
            raise ValueError(f"{name} must have shape {self.array.shape}, not {array.shape}")
        self._inputs.append(self.device.dense(array, self.order))
        return self._inputs[-1]

    def vector(self, name: str, value: Any, dtypes: Collection[np.dtype]) -> Array:
        """Another input, with one axis of any length. A list is moved to the device."""
        device, array = take_typed(name, value, dtypes)
        if isinstance(value, list | tuple | range):
            device, array = self.device, self.device.upload(array)
        check_same_device(name, device, self.device)
        if array.ndim != 1:
            raise ValueError(f"{name} must have one axis, not shape {array.shape}")
        self._inputs.append(self.device.dense(array))
        return self._inputs[-1]

    def result(self, dtype: np.dtype, out: Any = None, shape: Shape | None = None) -> Array:
        """Where the kernel should write its result, which `deliver` then hands over.

        Without `shape` the work is element by element, so `out` may be an input.
        """
        if out is None and self.order is None:
            return self.device.allocate(self.array.shape if shape is None else shape, dtype)
        elementwise = shape is None
        shape = self.array.shape if shape is None else shape
        if out is not None:
            array = self._destination = self._checked_out(out, dtype, shape)
            fits = array.dtype == dtype and is_dense(array, self.order)
            if fits and not any(self._disturbs(array, x, elementwise) for x in self._inputs):
                return array
        return self.device.empty(shape, dtype, self.order)

    def strided_result(self, out: Any = None) -> Array:
        """`result`, like the input, for work that can write any strides and byte order.

        It is either the very same view as the input, or apart from it.
        """
        x, device = self.array, self.device
        if out is not None:
            y = self._destination = self._checked_out(out, x.dtype, x.shape)
            gap = device.address(y) - device.address(x)
            (x_first, x_last), (y_first, y_last) = _reach(x), _reach(y)
            is_same = gap == 0 and y.strides == x.strides
            if is_same or not x_first - y_last < gap < x_last - y_first:
                return y
        return device.empty(x.shape, x.dtype, memory_order(x))

    def deliver(self, result: Array, out: Any = None) -> Any:
        if out is None:
            return self.device.export(result)
        if result is not self._destination:
            self.device.copy(self._destination, result)
        if library := library_of(out):
            library.wrote(out)
        return out

    def per_block(self, flat: Array, grid: Grid, *each: int) -> Array:
        return per_block(flat, grid, self.order, *each)

    def _checked_out(self, out: Any, dtype: np.dtype, shape: Shape) -> Array:
        library = library_of(out)
        if not (library or hasattr(out, "shape")) or isinstance(out, np.generic):
            raise TypeError(f"out must be an array, not {type(out).__name__}")
        device, array = library.take_out(out) if library else take("out", out)
        if not (library or isinstance(out, np.ndarray)):
            check_not_copied(out, array, take("out", out)[1])
        check_same_device("out", device, self.device)
        if library and array.dtype == UINT8 and is_small_float(dtype):
            array = array.view(dtype)
        if array.dtype != dtype and (array.dtype.isnative or array.dtype.newbyteorder() != dtype):
            raise TypeError(f"out must have dtype {dtype}, not {array.dtype}")
        if array.shape != shape:
            raise ValueError(f"out must have shape {shape}, not {array.shape}")
        if not array.flags.writeable:
            raise ValueError("out must be writable, not read-only or immutable")
        if array.size and any(
            n > 1 and not step for n, step in zip(shape, array.strides, strict=True)
        ):
            raise ValueError("out must have memory for each element, not be a broadcast view")
        return array

    def _disturbs(self, out: Array, other: Array, elementwise: bool) -> bool:
        """Whether writing `out` could change what is yet to be read from `other`."""
        gap = self.device.address(out) - self.device.address(other)
        if gap == 0 and elementwise and out.dtype.itemsize == other.dtype.itemsize:
            return False
        first, last = _reach(other)
        return bool(first - out.size * out.dtype.itemsize < gap < last)


def _reach(array: Array) -> tuple[int, int]:
    """Where its memory starts and ends, in bytes from its first element."""
    first, last = 0, array.dtype.itemsize
    for length, stride in zip(array.shape, array.strides, strict=True):
        first += min((length - 1) * stride, 0)
        last += max((length - 1) * stride, 0)
    return first, last
