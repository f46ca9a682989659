"""A convolution from floats to floats, by way of codes that have a fixed range."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbquant._arithmetic.equation import BlockScale, Shared
from nbquant._backend.job import Job
from nbquant._backend.planner import Planner, Slot
from nbquant._base.blocks import Shape
from nbquant._base.dtypes import FLOAT32
from nbquant._ops.apply import apply_step
from nbquant._ops.quantized import Quantized
from nbquant._values.qparams import QParams, scaling_of
from nbquant.cpu._addresses import on_addresses
from nbquant.cpu._device import HOST
from nbquant.nn import _images, _operands
from nbquant.nn._product import Goal, filter_product
from nbquant.nn._window import Sliding, Window, checked_filters
from nbquant.nn._workspace import plan_workspace


class StaticConvolution:
    """The arguments are those of `QConv2d`, and the input's qparams. Images are indexed NCHW."""

    def __init__(
        self, weight: Quantized, bias: Any, qparams: QParams, groups: int, *sliding: Any
    ) -> None:
        """`sliding` is the stride, the padding and the dilation."""
        filters = _operands.weight("weight", weight)
        groups = checked_filters("weight", filters.codes.shape, groups)
        self._outputs, depth, *kernel = filters.codes.shape
        self._inputs, self._sliding = (
            depth * groups,
            Sliding.checked((kernel[0], kernel[1]), *sliding),
        )
        self._product = filter_product(filters, groups, bias, "onnxruntime")
        self._scaling, self._affine = scaling_of(qparams), _operands.affine("qparams", qparams)

    def result_shape(self, shape: Shape) -> Shape:
        _images.as_images("x", np.broadcast_to(0, shape), "NCHW", self._inputs)
        return shape[0], self._outputs, *self._sliding.over("x", shape[2:]).positions

    def run(self, x: np.ndarray, y: np.ndarray) -> None:
        """Fills `y`, which is float32 of the `result_shape`. Both may have any strides."""
        affine, scaling = self._affine, self._scaling
        codes = apply_step(scaling.rule.quantize, scaling, HOST, x, None, affine.format.dtype)
        run = functools.partial(self._product.run, self._product.stage(affine, Goal()), affine)
        _images.slide(run, codes, y, self._sliding.over("x", x.shape[2:]))

    def on_addresses(self, shape: Shape) -> Callable[[int, int], None] | None:
        """`run` for dense float32 with the channels last, if this layer has such a routine."""
        sizes = math.prod(shape), math.prod(self.result_shape(shape))
        if self._product.is_depthwise or not all(sizes):
            return None
        plan = functools.partial(self._plan, self._sliding.over("x", shape[2:]))
        return on_addresses(plan, *((size, FLOAT32) for size in sizes))

    def _plan(self, window: Window, planner: Planner, x: Slot, y: Slot) -> None:
        rule, (scale, zero, _) = self._scaling.rule, self._scaling.on(HOST)
        codes = plan_workspace(planner, "input", x.size, self._affine.format.dtype)
        numbers = BlockScale(scale, zero), Shared(None), rule.operands(planner, FLOAT32)
        planner.map(Job(rule.quantize, (x,), (codes,), *numbers))
        self._product.plan(planner, self._affine, codes, y, window)
