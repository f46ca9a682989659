"""What a parent gets when it reads the `weight` of a module that holds only codes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from nbquant._base.blocks import Shape


class LazyWeight(Tensor):
    """Its values are decoded by each operator that uses them.

    Most parents ask only for the dtype or the device, and some do so on every call.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    decode: Callable[[], Tensor]

    def __new__(
        cls, decode: Callable[[], Tensor], shape: Shape, dtype: torch.dtype, device: torch.device
    ) -> "LazyWeight":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.decode = decode
        return weight

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:
            return cls(args[0].decode, args[0].shape, args[0].dtype, args[0].device)
        schema = op._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | (kwargs or {})
        written = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        if any(isinstance(leaf, cls) for leaf in _pytree.tree_leaves(written)):
            raise RuntimeError(
                "a quantized weight cannot be changed in place: change the float model, "
                "and quantize that again"
            )
        args, kwargs = _pytree.tree_map_only(
            cls, lambda weight: weight.decode(), (args, kwargs or {})
        )
        return op(*args, **kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.fill_(0)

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
