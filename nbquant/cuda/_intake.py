"""The way in. Nothing else of the back end is imported until a device array arrives."""

import importlib
from typing import Any

import numpy as np

from nbquant._backend.compiling import compile_once
from nbquant._backend.device import Device
from nbquant._backend.job import Array

_NARROW_INTEGERS = {np.dtype(name) for name in ("int2", "uint2", "int4", "uint4")}


def take(name: str, value: Any) -> tuple[Device, Array]:
    """The GPU that `value` lives on, and a view of it there."""
    try:
        device, array = _load().take(value)
    except BufferError as error:
        raise _not_plain(name, error) from None
    dtype = array.dtype
    if not dtype.isnative:
        raise TypeError(f"{name} must be in native byte order on a GPU, not {dtype}")
    if dtype in _NARROW_INTEGERS:
        raise TypeError(f"{name} must be int8 or uint8 on a GPU, not {dtype}")
    if array.size and any(offset % dtype.itemsize for offset in (array.address, *array.strides)):
        raise ValueError(f"{name} must be aligned to its {dtype.itemsize}-byte items on a GPU")
    return device, array


def take_tensor(name: str, tensor: Any) -> tuple[Device, Array]:
    """Like `take` for torch, whose tensors need fewer checks."""
    try:
        return _load().take_tensor(tensor)
    except BufferError as error:
        raise _not_plain(name, error) from None


def _not_plain(name: str, error: BufferError) -> TypeError:
    return TypeError(f"{name} must be a plain, strided array of numbers: {error}")


@compile_once
def _load() -> Any:
    try:
        # Numba has an older CUDA target of its own, which would load without this package.
        importlib.import_module("numba_cuda")
        from nbquant.cuda import _driver, _libraries
    except ImportError as error:
        raise ImportError(
            "CUDA arrays need numba-cuda: pip install 'nbquant[cuda13]', or 'nbquant[cuda12]' if "
            f"your other libraries use CUDA 12 ({error})"
        ) from None
    _driver.start()
    return _libraries
