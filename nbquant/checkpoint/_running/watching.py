"""Observes what each weight multiplies, whichever module or function does the multiplying."""

import functools
import importlib.util
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import nbquant as nq
from nbquant.checkpoint._measured import LayerInputs, matrix_names
from nbquant.checkpoint._running.parameters import Filling, as_torch

#: Each kind of product, and where its left factor is among its arguments.
_PRODUCTS = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


class HeadReached(BaseException):
    """Leaves the model's own code before the logits are computed."""


class Watcher(TorchFunctionMode):
    """While it is entered, it gathers the `inputs` of those of `weights` that are `wanted`.

    Weights are known by their memory, which their views and an expert's slice of a stack share.
    """

    def __init__(
        self,
        weights: Mapping[Filling, torch.Tensor],
        wanted: Collection[str],
        head: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        self.inputs: dict[str, LayerInputs] = {}
        #: The matrices that the model holds with a row for each input.
        self.transposed: set[str] = set()
        self._head = None if head is None else _memory(head)
        self._names = {
            _memory(matrix): (names, values.ndim == 2)
            for filling, values in weights.items()
            for names, matrix in matrices_of(filling, values)
            if any(name in wanted for name in names)
        }
        #: The last input, which is held so that no other takes its memory, and its observer.
        self._last: tuple[torch.Tensor, int, nq.InputObserver] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _PRODUCTS and len(factors := args[_PRODUCTS[name] :]) > 1:
            x, matrix = factors[0].detach(), factors[1].detach()
            if matrix.ndim == 2:
                self._observe(x, matrix.T if name == "linear" else matrix)
                if _memory(matrix) == self._head:
                    raise HeadReached
            elif matrix.ndim == x.ndim == 3 and _memory(matrix[0]) in self._names:
                # Each expert gets all tokens, and those that are routed elsewhere as zeros.
                for rows, expert in zip(x, matrix, strict=False):
                    self._observe(rows[rows.any(1)], expert)
        return func(*args, **(kwargs or {}))

    def _observe(self, x: torch.Tensor, matrix: torch.Tensor) -> None:
        """For `x @ matrix`."""
        if not (x.numel() and (found := self._names.get(_memory(matrix)))):
            return
        names, is_alone = found
        repeated = self._observer_if_repeated(x)
        if names[0] not in self.inputs:
            observer = repeated or nq.InputObserver(hessian=True)
            upload = functools.partial(_uploaded, _workplace(x))
            is_transposed = not matrix.T.is_contiguous()
            self.transposed.update(names * is_transposed)
            # An expert is turned round as it is taken from its stack.
            inputs = LayerInputs(observer, upload, is_transposed and is_alone)
            self.inputs |= dict.fromkeys(names, inputs)
        own = self.inputs[names[0]].observer
        if own and own is not repeated:
            self._last = x, x._version, own.update(x.to(_workplace(x)))

    def _observer_if_repeated(self, x: torch.Tensor) -> nq.InputObserver | None:
        """Layers that multiply one input in turn, as q, k and v do, share its Hessian."""
        if self._last is None:
            return None
        last, version, observer = self._last
        is_same = _memory(x) == _memory(last) and x.shape[-1] == last.shape[-1]
        return observer if is_same and x._version == version else None


def matrices_of(filling: Filling, values: torch.Tensor) -> Iterator[tuple[list[str], torch.Tensor]]:
    """The matrices in `values`, of the filling's shape, and the names of what each one holds."""
    if filling.layers:
        each = len(filling.layers) // len(values)
        for expert, matrix in enumerate(values):
            yield [layer.name for layer in filling.layers[expert * each :][:each]], matrix
    elif values.ndim == 3:
        yield from zip(([name] for name in matrix_names(filling.tensor)), values, strict=True)
    elif values.ndim == 2:
        yield [tensor.name for tensor in (filling.tensor, *filling.copies)], values


def _memory(values: torch.Tensor) -> tuple[int, int]:
    return values.data_ptr(), values.numel()


def _workplace(x: torch.Tensor) -> torch.device:
    """Our own kernels need the cuda extra to follow the model to a GPU."""
    return x.device if importlib.util.find_spec("numba_cuda") else torch.device("cpu")


def _uploaded(device: torch.device, matrix: Any) -> torch.Tensor:
    return as_torch(matrix).to(device)
