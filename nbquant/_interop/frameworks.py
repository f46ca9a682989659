"""Views the arrays of other libraries, and gives results their type. Neither way copies.

No library is imported here: whoever holds one of its arrays has imported it.
"""

import functools
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from nbquant._backend import dlpack
from nbquant._backend.device import Device
from nbquant._backend.dlpack import export_through, from_dlpack_of
from nbquant._backend.job import Array
from nbquant._base.blocks import Shape
from nbquant._base.checks import is_instance
from nbquant._base.dtypes import UINT8, is_small_float, unsigned
from nbquant._interop.recycling import recycled_empty
from nbquant._interop.tensor_checks import TensorChecks, symbolic_tracing_error
from nbquant.cpu._caches import aligned_empty
from nbquant.cpu._device import HOST, CpuDevice


class Library:
    """Any DLPack producer. Results go back through its library's `from_dlpack`, if it has one."""

    def take(self, name: str, value: Any) -> tuple[Device, Array]:
        if hasattr(value, "__cuda_array_interface__") and not hasattr(value, "__dlpack_device__"):
            return _cuda().take(name, value)
        try:
            kind = dlpack.device_type(value)
            if kind in dlpack.CUDA_TYPES:
                return _cuda().take(name, value)
            if kind not in dlpack.HOST_TYPES:
                raise _unsupported(name, dlpack.DEVICE_NAMES.get(kind, f"DLPack device {kind}"))
            array = dlpack.to_numpy(value)
        except BufferError as error:
            raise TypeError(f"{name} must be an array that DLPack can share: {error}") from None
        from_dlpack = from_dlpack_of(value)
        wrap = functools.partial(export_through, from_dlpack) if from_dlpack else None
        return CpuDevice(wrap) if wrap else HOST, array

    def take_out(self, out: Any) -> tuple[Device, Array]:
        """Like `take`, for an array that a kernel is to write."""
        device, array = self.take("out", out)
        if device.is_host:
            check_not_copied(out, array, self.take("out", out)[1])
        return device, array

    def wrote(self, out: Any) -> None:
        """Tells the library that a kernel changed one of its arrays."""


def check_not_copied(out: Any, view: np.ndarray, second_view: np.ndarray) -> None:
    """An object that hands out a new copy each time would never see what a kernel writes."""
    if view.size and not np.may_share_memory(view, second_view):
        raise TypeError(
            f"out must share its memory, which this {type(out).__name__} does not: "
            "assign the result to it instead"
        )


class Torch(Library):
    """Avoids `Tensor.numpy`, after which a tensor's storage can never be resized again."""

    def __init__(self) -> None:
        torch = self._torch = sys.modules["torch"]
        # `Tensor.__dlpack__` spends 2 microseconds on checks before it calls this.
        self._to_dlpack = getattr(torch._C, "_to_dlpack_versioned", torch.utils.dlpack.to_dlpack)
        self._from_numpy = torch.from_numpy
        self._checks = TensorChecks(torch)
        _BY_TYPE.update(dict.fromkeys(self._checks.ordinary_types, self))
        shared = [dtype for dtype in dlpack.TYPE_CODES if hasattr(torch, dtype.name)]
        #: The dtypes that cross as unsigned bits: those bits, and the other side's dtype.
        self._imports = {
            getattr(torch, dtype.name): (getattr(torch, unsigned(dtype).name), dtype)
            for dtype in shared
        }
        self._exports = {dtype: (unsigned(dtype), getattr(torch, dtype.name)) for dtype in shared}
        self.host = _TorchHost(self._export)

    def take(self, name: str, value: Any) -> tuple[Device, Array]:
        if not self._checks.is_intercepted():
            return self._view(name, value)
        with self._checks.unintercepted(name, value):
            return self._view(name, value)

    def is_watched(self, tensor: Any) -> bool:
        """Whether a subclass, a tracer, a transform or a mode would see an operator on it."""
        return type(tensor) not in self._checks.ordinary_types or self._checks.is_intercepted()

    def is_traced(self) -> bool:
        return self._checks.tracer() is not None

    def unobserved(self) -> AbstractContextManager[None]:
        """For work on real tensors that is no part of what is being traced."""
        return self._checks.unobserved() if self._checks.is_intercepted() else nullcontext()

    def take_contiguous(self, tensor: Any) -> tuple[Device, Array] | None:
        """For a tensor that is not watched. None if it has gaps, or `take` would refuse it."""
        try:
            return self._view("x", tensor) if tensor.is_contiguous() else None
        except (TypeError, ValueError, RuntimeError):
            return None

    def _view(self, name: str, tensor: Any) -> tuple[Device, Array]:
        tensor = self._checks.plain(name, tensor)
        dtype = tensor.dtype
        if tensor.is_neg() or dtype.is_complex:
            tensor = tensor.detach().resolve_neg().resolve_conj()
        if not tensor.is_cpu:
            if tensor.is_cuda and self._torch.version.hip is None:
                return _cuda().take_tensor(
                    name, tensor.detach() if tensor.requires_grad else tensor
                )
            raise _unsupported(name, "ROCm" if tensor.is_cuda else tensor.device)
        bits, own = self._imports.get(dtype, (None, None))
        try:
            capsule = self._to_dlpack(tensor if bits is None else tensor.view(bits))
            array = np.from_dlpack(dlpack.Offer(capsule))  # type: ignore[arg-type]
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor of numbers, not {dtype}: {error}") from None
        return self.host, array if own is None else array.view(own)

    def take_out(self, out: Any) -> tuple[Device, Array]:
        torch, taken = self._torch, self.take("out", out)
        if self._checks.is_intercepted():
            self._checks.check_untraced("out")
        if out.is_neg():
            raise ValueError("out must not be a lazily negated view")
        if out.requires_grad and torch.is_grad_enabled():
            raise ValueError("out must not require gradients, except under torch.no_grad()")
        if self._checks.has_tangent(out):
            raise ValueError("out must not be a dual tensor, whose tangent would be left as it is")
        return taken

    def wrote(self, out: Any) -> None:
        # Autograd can then refuse a backward pass that needs the old values.
        self._torch.autograd.graph.increment_version(out)

    def _export(self, array: np.ndarray) -> Any:
        dtype = array.dtype
        if dtype.isbuiltin == 1:
            return self._from_numpy(array)
        if dtype in self._exports:
            bits, own = self._exports[dtype]
            return self._from_numpy(array.view(bits)).view(own)
        return self._from_numpy(array.view(UINT8) if is_small_float(dtype) else array)


class _TorchHost(CpuDevice):
    def allocate(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return recycled_empty(shape, dtype)


class _TorchProxy(Library):
    """It has every attribute, so it would pass for a DLPack producer."""

    def take(self, name: str, value: Any) -> tuple[Device, Array]:
        raise symbolic_tracing_error(name)


class Jax(Library):
    def take(self, name: str, value: Any) -> tuple[Device, Array]:
        jax = sys.modules["jax"]
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"{name} must be a concrete array, not a JAX tracer: "
                "call this outside jit, grad and vmap, or use nbquant.jax.fake_quantize"
            )
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
            raise TypeError(f"{name} must be an array of numbers, not of {value.dtype}")
        if value.is_deleted():
            raise ValueError(f"{name} must not be a JAX array that was deleted or donated")
        place, *others = value.devices()
        if others:
            raise ValueError(f"{name} must be on one device, not spread over {1 + len(others)}")
        if place.platform == "cpu":
            return _jax_device(place if value.committed else None), np.asarray(value)
        if place.platform != "gpu":
            raise _unsupported(name, place)
        return super().take(name, value)

    def take_out(self, out: Any) -> tuple[Device, Array]:
        raise ValueError("out must be writable, not a JAX array, which is immutable")


class _JaxHost(CpuDevice):
    """`place` is the JAX device that results are committed to, or None."""

    def __init__(self, place: Any) -> None:
        super().__init__()
        self._place = place

    def allocate(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        # JAX copies memory that does not start on a cache line.
        return aligned_empty(shape, dtype, smallest=0)

    def export(self, array: np.ndarray) -> Any:
        jax = sys.modules["jax"]
        if array.dtype.name.startswith("float6_"):
            array = array.view(UINT8)
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise TypeError(f"JAX cannot hold a result of {array.dtype} without jax_enable_x64")
        # A small result must not become a tracer if this call is made while tracing.
        with jax.ensure_compile_time_eval():
            if self._place is not None or jax.default_backend() == "cpu":
                return jax.device_put(array, self._place)
            return jax.device_put(array, jax.devices("cpu")[0])


_jax_device = functools.cache(_JaxHost)


#: A shorter way to the library, for its most common types.
_BY_TYPE: dict[type, Library] = {}


def library_of(value: Any) -> Library | None:
    """The library that `value` is an array of, or None if it is for `np.asarray` to read."""
    if library := _BY_TYPE.get(type(value)):
        return library
    if isinstance(value, np.ndarray):
        return None
    if is_instance(value, "torch", "Tensor"):
        return _library(Torch)
    if is_instance(value, "jax", "Array"):
        return _library(Jax)
    shares = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    if not shares:
        return None
    return _library(_TorchProxy if is_instance(value, "torch.fx", "Proxy") else Library)


def torch_library() -> Torch:
    return _library(Torch)


@functools.cache
def _library(kind: type[Library]) -> Any:
    return kind()


@functools.cache
def _cuda() -> Any:
    from nbquant.cuda import _intake

    return _intake


def _unsupported(name: str, place: object) -> ValueError:
    return ValueError(f"{name} must be on the CPU or a CUDA device, not on {place}")
