"""What a parent gets when it reads the `weight` of a module that holds only codes."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree

from nbquant._base.blocks import Shape
from nbquant._base.eager import is_compiled
from nbquant._interop.frameworks import torch_library


class LazyWeight(Tensor):
    """Its values are decoded by each operator that uses them.

    Most parents ask only for the dtype or the device, and some do so on every call.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    decode: Callable[[], Tensor]
    like: Tensor

    def __new__(
        cls, decode: Callable[[], Tensor], like: Tensor, device: torch.device
    ) -> "LazyWeight":
        """`like` is a meta tensor of the form that `decode` gives."""
        form: Any = {"strides": like.stride(), "dtype": like.dtype, "device": device}
        weight = Tensor._make_wrapper_subclass(cls, like.shape, **form)
        weight.decode, weight.like = decode, like
        return weight

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs, schema = args[0], kwargs or {}, op._schema.arguments
        # In inference mode, an operator such as `to` comes whole, and claims to be a view.
        if op.is_view and (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
        if op.is_view and isinstance(first, cls):
            return first._viewed(lambda tensor: op(tensor, *args[1:], **kwargs))
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        if any(isinstance(leaf, cls) for leaf in _pytree.tree_leaves(written)):
            _refuse()
        args, kwargs = _pytree.tree_map_only(cls, lambda weight: weight.decode(), (args, kwargs))
        return op(*args, **kwargs)

    data = property(Tensor.detach, lambda self, value: _refuse())

    def _viewed(self, view: Callable[[Tensor], Any]) -> Any:
        """Views stay lazy, so that a write to one is refused too."""
        with torch.inference_mode(self.is_inference()):
            like = view(self.like)
            if isinstance(like, Tensor):
                return LazyWeight(lambda: view(self.decode()), like, self.device)
            whole = functools.cache(lambda: view(self.decode()))
            parts = (lambda i=i: whole()[i] for i in range(len(like)))
            return list(map(LazyWeight, parts, like, itertools.repeat(self.device)))

    def __dlpack__(self, **options: Any) -> Any:
        return self.decode().__dlpack__(**options)

    def __format__(self, spec: str) -> str:
        return format(self.decode(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.decode())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decode().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.decode()

    def numpy(self, *, force: bool = False) -> Any:
        return self.decode().numpy(force=force)

    def tolist(self) -> Any:
        return self.decode().tolist()


def weight_from(
    buffer: Tensor, decode: Callable[[], Tensor], shape: Shape, dtype: torch.dtype
) -> Tensor:
    """A compiler drops what is not used by itself, so it gets the values."""
    if is_compiled() or torch_library().is_watched(buffer):
        return decode()
    return LazyWeight(decode, torch.empty(shape, dtype=dtype, device="meta"), buffer.device)


def _refuse() -> NoReturn:
    raise RuntimeError(
        "a quantized weight cannot be changed in place: change the float model, "
        "and quantize that again"
    )
