"""Decides whether the memory of a torch tensor may be read as its values.

torch checks little here: it hands out the address of memory that a tensor lacks or has outgrown.
Each call into torch costs tens of nanoseconds, so an ordinary tensor makes as few as can be, and
the reason for a refusal is worked out afterwards.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from nbquant._base.blocks import Shape

_USE_THE_OPERATOR = "use nbquant.torch.fake_quantize, or a module that has seen data, in eval mode"
_NESTED = "a nested tensor: pass each part of its unbind()"
_SUBCLASS_ADVICE = {
    "DTensor": "pass its to_local() or full_tensor()",
    "AsyncCollectiveTensor": "pass the result of its wait()",
    "MaskedTensor": "fill it with to_tensor()",
    "FakeTensor": f"under torch.export or torch.compile, {_USE_THE_OPERATOR}",
    "FunctionalTensor": f"under torch.export or torch.compile, {_USE_THE_OPERATOR}",
}


class TensorChecks:
    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch
        self.ordinary_types = torch.Tensor, torch.nn.Parameter
        self.is_intercepted = _interception_test(torch._C, self._has_proxy_mode)

    @contextlib.contextmanager
    def unintercepted(self, name: str, tensor: Any) -> Iterator[None]:
        """Lets views of `tensor` be real, unless a tracer would take results for constants."""
        torch = self._torch
        # Among fake tensors, a real one is indeed a constant.
        if not (self._has_fake_mode() or self._is_constant_of_trace(tensor)):
            self.check_untraced(name)
        # Results on a GPU come from `torch.empty`, which would give them no memory.
        is_wrapping = self._has_fake_mode() or torch._C._are_functorch_transforms_active()
        if is_wrapping and tensor.is_cuda:
            raise TypeError(
                f"{name} must not be a CUDA tensor under FakeTensorMode or a torch.func transform: "
                f"{_USE_THE_OPERATOR}"
            )
        with self.unobserved():
            yield

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        """Hides this thread's operators from every tracer, transform and dispatch mode."""
        torch = self._torch
        trace = torch._C._get_tracing_state()
        with torch._C._DisableFuncTorch(), torch.utils._python_dispatch._disable_current_modes():
            torch._C._set_tracing_state(None)
            try:
                yield
            finally:
                torch._C._set_tracing_state(trace)

    def _is_constant_of_trace(self, tensor: Any) -> bool:
        """Whether `torch.jit.trace` is running, and itself takes the tensor for a constant."""
        internals = self._torch._C
        if not internals._is_tracing() or tensor.requires_grad:
            return False
        return bool(internals._get_value_trace(tensor).node().kind() == "prim::Constant")

    def tracer(self) -> str | None:
        """The name of any that records this thread's operators."""
        if self._torch._C._is_tracing():
            return "torch.jit.trace"
        return "make_fx or torch.export" if self._has_proxy_mode() else None

    def check_untraced(self, name: str) -> None:
        if (tracer := self.tracer()) is None:
            return
        raise TypeError(
            f"{name} must not be a tensor under {tracer}, which cannot record this call and would "
            f"keep its result as a constant: make it before tracing, or {_USE_THE_OPERATOR}"
        )

    def plain(self, name: str, tensor: Any) -> Any:
        """`tensor` without a subclass's overrides, if it is strided and its storage holds it."""
        if type(tensor) not in self.ordinary_types:
            tensor = self._without_subclass(name, tensor)
        try:
            storage, offset = tensor.untyped_storage(), tensor.storage_offset()
            if offset or not tensor.is_contiguous() or tensor.is_nested:
                end = (offset + _span(tensor.shape, tensor.stride())) * tensor.itemsize
            else:
                end = tensor.nbytes
            if storage.data_ptr() and end <= storage.nbytes():
                return tensor
        except RuntimeError:
            pass  # It has no storage, or no strides.
        if problem := self._problem(tensor):
            raise _not_plain(name, problem)
        return tensor

    def has_tangent(self, tensor: Any) -> bool:
        forward_ad = self._torch.autograd.forward_ad
        return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None

    def _without_subclass(self, name: str, tensor: Any) -> Any:
        torch, kind = self._torch, type(tensor)
        # Whatever memory such a tensor has, only its own code knows what that memory means.
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            advice = _SUBCLASS_ADVICE.get(kind.__name__, "pass the plain tensor that it stands for")
            raise _not_plain(name, f"this {kind.__name__}, which has its own dispatch: {advice}")
        if torch.nn.parameter.is_lazy(tensor):
            raise _not_plain(name, f"this {kind.__name__}: run its module once first")
        with torch._C.DisableTorchFunctionSubclass():
            if tensor.layout != torch.strided:
                raise _not_plain(name, self._problem(tensor))
            return torch.Tensor.as_subclass(tensor, torch.Tensor)

    def _problem(self, tensor: Any) -> str | None:
        """What a tensor without usable storage is. None if it needs none: it is empty, or meta."""
        torch = self._torch
        if tensor.is_nested:
            return _NESTED
        if tensor.layout != torch.strided:
            return f"one of layout {tensor.layout}: pass its to_dense()"
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return f"one that a torch.func transform has wrapped: {_USE_THE_OPERATOR}"
        if not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor):
            return f"a batched or functional one: {_USE_THE_OPERATOR}"
        if not tensor.numel() or tensor.is_meta:
            return None
        if tensor._is_zerotensor():
            return "a ZeroTensor, which has no memory of its own: pass its clone()"
        if size := tensor.untyped_storage().nbytes():
            return f"one that reaches beyond its storage of {size} bytes"
        return "one that has no memory of its own: its storage was freed, as FSDP does"

    def _has_fake_mode(self) -> bool:
        internals = self._torch._C
        return internals._get_dispatch_mode(internals._TorchDispatchModeKey.FAKE) is not None

    def _has_proxy_mode(self) -> bool:
        internals = self._torch._C
        key = internals._TorchDispatchModeKey.PROXY
        before_dispatch = self._torch._ops._get_dispatch_mode_pre_dispatch(key)
        return (before_dispatch or internals._get_dispatch_mode(key)) is not None


def _interception_test(internals: Any, has_proxy_mode: Callable[[], bool]) -> Callable[[], Any]:
    """Asks whether a tracer, a transform or a dispatch mode sees this thread's operators."""
    is_tracing, is_transforming = internals._is_tracing, internals._are_functorch_transforms_active
    dispatch_modes = internals._len_torch_dispatch_stack
    function_modes = internals._len_torch_function_stack
    # A tracer that works before dispatch is in neither stack, but brings a function mode along.
    return lambda: (
        is_tracing()
        or dispatch_modes()
        or is_transforming()
        or (function_modes() and has_proxy_mode())
    )


@functools.lru_cache(1024)
def _span(shape: Shape, steps: Shape) -> int:
    """How many items lie from a tensor's first to its last."""
    return 1 + sum((length - 1) * step for length, step in zip(shape, steps, strict=True))


def _not_plain(name: str, problem: str | None) -> TypeError:
    return TypeError(f"{name} must be a plain, strided tensor, not {problem}")


def check_dispatchable(name: str, tensor: Any) -> None:
    """Names the kinds that torch's dispatcher would refuse an operator for, obscurely."""
    if tensor.is_nested:
        raise _not_plain(name, _NESTED)
    if type(tensor).__name__ == "DTensor":
        raise _not_plain(name, f"a DTensor: {_SUBCLASS_ADVICE['DTensor']}")


def symbolic_tracing_error(name: str) -> TypeError:
    return TypeError(
        f"{name} must be a tensor, not a Proxy of torch.fx: make this call in a leaf module or in "
        "a function marked torch.fx.wrap, or use nbquant.torch with torch.export"
    )
