"""DLPack, for the dtypes that NumPy's side of it refuses: bfloat16 and the 8-bit floats.

Such memory crosses as unsigned integers of the same width. Only the type code in a fresh capsule
is changed, so the consumer owns and frees the memory as usual.
"""

import ctypes
import math
import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from nbquant._base.dtypes import UINT8, is_small_float, unsigned

#: The device types whose memory the host can read: its own, and what CUDA or ROCm has pinned.
HOST_TYPES = (1, 3, 11)
#: CUDA's own memory, and its managed memory.
CUDA_TYPES = (2, 13)
DEVICE_NAMES = {4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 14: "oneAPI", 15: "WebGPU"}

_KIND_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_UNSIGNED_CODE = 1
#: The type code of each dtype that NumPy neither imports nor exports.
TYPE_CODES = {
    np.dtype(getattr(ml_dtypes, name)): code
    for name, code in {
        "bfloat16": 4,
        "float8_e3m4": 7,
        "float8_e4m3": 8,
        "float8_e4m3b11fnuz": 9,
        "float8_e4m3fn": 10,
        "float8_e4m3fnuz": 11,
        "float8_e5m2": 12,
        "float8_e5m2fnuz": 13,
        "float8_e8m0fnu": 14,
    }.items()
}
_NUMPY_CODES = {dtype: _KIND_CODES[dtype.kind] for dtype in map(np.dtype, "?bBhHiIqQlLefdFD")}
#: Each dtype by its type code and its bits.
_DTYPES = {(code, 8 * dtype.itemsize): dtype for dtype, code in (_NUMPY_CODES | TYPE_CODES).items()}


class DLTensor(ctypes.Structure):
    """Strides count elements, and are null for C order."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype(self) -> np.dtype:
        if self.lanes == 1 and (self.code, self.bits) in _DTYPES:
            return _DTYPES[self.code, self.bits]
        raise BufferError(f"no dtype has type code {self.code} and {self.lanes} x {self.bits} bits")


class _VersionedTensor(ctypes.Structure):
    """`DLManagedTensorVersioned`. Before version 1, a capsule began with its `DLTensor`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule: Any) -> DLTensor:
    """The description inside a capsule of version 0 or 1. It is valid while the capsule lives."""
    name = _name_of(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        tensor = DLTensor.from_address(_pointer_of(capsule, name))
    elif name == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(_pointer_of(capsule, name))
        if managed.version[0] > 1:
            raise BufferError(f"it has version {managed.version[0]} of DLPack, not 1")
        tensor = managed.tensor
    else:
        raise BufferError(f"its __dlpack__ gave {capsule!r}, not an unused DLPack capsule")
    if not tensor.data and math.prod(tensor.shape[: tensor.ndim]):
        raise BufferError("it has no memory")
    return tensor


def is_read_only(capsule: Any) -> bool:
    name = _name_of(capsule)
    if name != b"dltensor_versioned":
        return True
    return bool(_VersionedTensor.from_address(_pointer_of(capsule, name)).flags & 1)


def request(producer: Any, **options: Any) -> Any:
    """A capsule, of version 1 if the producer has it: only that can say that memory is writable."""
    try:
        return producer.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return producer.__dlpack__(**options)


def device_type(producer: Any) -> int:
    if hasattr(producer, "__dlpack_device__"):
        return int(producer.__dlpack_device__()[0])
    capsule = request(producer)
    return tensor_in(capsule).device_type


class Offer:
    """Hands a capsule of host memory to `np.from_dlpack`, which asks for a producer."""

    __slots__ = ("_capsule",)

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, dl_device: Any = None, copy: Any = None, max_version: Any = None) -> Any:
        return self._capsule


def to_numpy(producer: Any) -> np.ndarray:
    """A view of a producer's host memory."""
    capsule = request(producer)
    tensor = tensor_in(capsule)
    dtype = tensor.dtype
    if dtype in TYPE_CODES:
        tensor.code = _UNSIGNED_CODE
    return np.from_dlpack(Offer(capsule)).view(dtype)  # type: ignore[arg-type]


class Retagged:
    """A producer that offers the unsigned integers of another as one of `TYPE_CODES`."""

    def __init__(self, bits: Any, dtype: np.dtype) -> None:
        self._bits, self._code = bits, TYPE_CODES[dtype]

    def __dlpack_device__(self) -> Any:
        return self._bits.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._bits.__dlpack__(**options)
        tensor_in(capsule).code = self._code
        return capsule


def as_producer(array: np.ndarray) -> Any:
    """A producer of a NumPy array, whose dtype may be one of `TYPE_CODES`."""
    dtype = array.dtype
    return Retagged(array.view(unsigned(dtype)), dtype) if dtype in TYPE_CODES else array


def from_dlpack_of(value: Any) -> Callable[[Any], Any] | None:
    """The function that makes arrays of the same library as `value`, if there is one."""
    if hasattr(value, "__array_namespace__"):
        return value.__array_namespace__().from_dlpack
    return getattr(sys.modules.get(type(value).__module__.partition(".")[0]), "from_dlpack", None)


def export_through(
    from_dlpack: Callable[[Any], Any],
    array: Any,
    offer: Callable[[Any], Any] = as_producer,
) -> Any:
    if is_small_float(array.dtype):
        # Libraries refuse a dtype that they lack with errors of every kind.
        try:
            return from_dlpack(offer(array))
        except (BufferError, RuntimeError, TypeError, ValueError):
            array = array.view(UINT8)
    try:
        return from_dlpack(offer(array))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"the input's library cannot hold {array.dtype}: {error}") from None
