"""Keeps codes from being cast, or loaded into a module that would read them otherwise."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from nbquant._base.printable import printable
from nbquant.torch._functional import without_cast


class Described(nn.Module):
    """Its `state_dict` has `description`, a text in UTF-8, which a loaded state must share."""

    #: The buffers that follow a cast of the model. No other may be rounded.
    _CAST: tuple[str, ...] = ()

    def _describe(self, text: str, dtype: torch.dtype) -> None:
        """`dtype` is that of the float weight."""
        self._description, self._dtype = text, dtype
        self.register_buffer(
            "description", torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device="cpu")).dtype
        cast, moved = [self._buffers[name] for name in self._CAST], without_cast(fn)
        return super()._apply(
            lambda t: fn(t) if any(t is each for each in cast) else moved(t), recurse
        )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        stored = state_dict.get(f"{prefix}description")
        if isinstance(stored, torch.Tensor) and not stored.is_meta:
            text = stored.flatten()[:64_000].to("cpu", torch.uint8).numpy().tobytes()
            if text != self._description.encode():
                error_msgs.append(
                    f"{prefix[:-1] or 'the module'} holds {self._description}, but the state has "
                    f"{printable(text.decode(errors='replace'))}: quantize the model in the way "
                    "that the saved one was"
                )
                return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
