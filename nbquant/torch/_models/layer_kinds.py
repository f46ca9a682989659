"""What `Linear`, `Conv1d` and `Conv2d` do, for modules that have their attributes."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from nbquant.torch._models.selection import copy_attributes

KINDS = nn.Linear, nn.Conv1d, nn.Conv2d


class LayerLike(nn.Module):
    """`_axes` is the number that its window slides along: 0, 1 or 2."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str
    #: A max pool that the results go through.
    pool: Any

    def _take_options(self, layer: Any) -> None:
        copy_attributes(layer, self)
        if isinstance(layer, LayerLike):
            self._axes: int = layer._axes
            self._margins: list[int] = layer._margins
            self._sizes: str = layer._sizes
            return
        self._axes, self._sizes = layer.weight.ndim - 2, layer.extra_repr()
        #: Before and after each axis, from the last to the first.
        self._margins = list(getattr(layer, "_reversed_padding_repeated_twice", ()))

    def _padded(self, x: Tensor) -> Tensor:
        if self._pads_by_itself():
            return x
        return functional.pad(x, self._margins, self.padding_mode.replace("zeros", "constant"))

    def _zeros_to_add(self) -> list[int]:
        """At both ends of each axis of what `_padded` gives."""
        return self._margins[::-2] if self._pads_by_itself() else [0] * self._axes

    def _pads_by_itself(self) -> bool:
        return self.padding_mode == "zeros" and self._margins[::2] == self._margins[1::2]

    def _in_floats(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self._axes:
            return functional.linear(x, weight, bias)
        x, padding = self._padded(x), self._zeros_to_add()
        convolve = functional.conv1d if self._axes == 1 else functional.conv2d
        return convolve(x, weight, bias, self.stride, padding, self.dilation, self.groups)

    def _pooled(self, y: Tensor) -> Tensor:
        return y if self.pool is None else self.pool(y)

    def _check_batched(self, x: Tensor) -> None:
        """With another rank, a batch norm works along another axis than that of the outputs."""
        if x.ndim != self._axes + 2:
            raise ValueError(
                f"the input of a layer with a folded batch norm must have {self._axes + 2} axes, "
                f"not shape {tuple(x.shape)}: to keep the norm apart, name it in prepare's ignore"
            )

    def _kind_name(self) -> str:
        return KINDS[self._axes].__name__
