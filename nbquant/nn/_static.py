"""A convolution from floats to floats, by way of codes that have a fixed range.

It works on a few images at a time, so that their codes, and any sums that are to be pooled or
transposed, stay in the cache.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbquant._arithmetic.equation import BlockScale, Shared
from nbquant._backend.job import Job
from nbquant._backend.planner import Planner, Slot
from nbquant._base.blocks import Shape
from nbquant._base.dtypes import COMPUTE_DTYPE, FLOAT32
from nbquant._ops.quantized import Quantized
from nbquant._values.qparams import QParams, scaling_of
from nbquant.cpu._addresses import on_addresses
from nbquant.cpu._device import HOST
from nbquant.cpu._launch import thread_limit
from nbquant.nn import _images, _operands
from nbquant.nn._excess import LARGEST_SAFE
from nbquant.nn._pooling import pool_floats
from nbquant.nn._product import Goal, filter_product
from nbquant.nn._runners import Planned
from nbquant.nn._transpose import transpose
from nbquant.nn._window import Sliding, Window, checked_filters, even_length

#: About the most codes, or bytes of sums, that a thread has at a time.
_BYTES_PER_THREAD = 1 << 19
#: With a zero point this near the lowest code, an input is taken to be rectified, so mostly small.
_LOW_ZERO = 32


class Orders(NamedTuple):
    """Whether the channels of a pixel lie together, in the input and in the result."""

    input: bool
    result: bool


class StaticConvolution:
    """`qparams` are those of the input. The largest result in each window of any `pool` is kept."""

    def __init__(
        self,
        weight: Quantized,
        bias: Any,
        qparams: QParams,
        groups: int,
        sliding: Sliding,
        pool: Sliding | None = None,
    ) -> None:
        filters = _operands.weight("weight", weight)
        groups = checked_filters("weight", filters.codes.shape, groups)
        self._outputs, self._inputs = len(filters.codes), filters.codes.shape[1] * groups
        self._sliding, self._pool = sliding, pool
        self._scaling, self._affine = scaling_of(qparams), _operands.affine("qparams", qparams)
        format, _, zero = self._affine
        has_small_inputs = zero + self._affine.lift <= _LOW_ZERO or (
            format.max + self._affine.lift <= LARGEST_SAFE
        )
        self._product = filter_product(filters, groups, bias, "onnxruntime", has_small_inputs)

    def result_shape(self, shape: Shape) -> Shape:
        """Both shapes are NCHW."""
        _images.as_images("x", np.broadcast_to(0, shape), "NCHW", self._inputs)
        size = self._sliding.over("x", shape[2:]).positions
        size = self._pool.over("x", size).positions if self._pool else size
        return shape[0], self._outputs, *size

    def routine(self, shape: Shape, dtype: np.dtype, orders: Orders) -> Callable[[int, int], None]:
        """It takes the addresses of an input and of a float32 result, which are dense."""
        assert orders.result or self._pool is None
        arrays = (math.prod(shape), dtype), (math.prod(self.result_shape(shape)), FLOAT32)
        return on_addresses(functools.partial(self._plan, shape, orders), *arrays)

    def _plan(self, shape: Shape, orders: Orders, planner: Planner, x: Slot, y: Slot) -> None:
        runner, window, images = Planned(planner), self._sliding.over("x", shape[2:]), shape[0]
        pixels = math.prod(window.positions)
        read, written = math.prod(shape[1:]), math.prod(self.result_shape(shape)[1:])
        is_transposed = not orders.result and min(pixels, self._outputs) > 1
        staged = 4 * pixels * self._outputs if self._pool or is_transposed else 0
        together = even_length(images, _most_items(max(read, staged)))
        for first in range(0, images, together):
            count = min(together, images - first)
            codes = self._quantized(runner, runner.part(x, first * read, count * read))
            if not orders.input:
                codes = self._interleaved(runner, codes, (count, shape[1], shape[2] * shape[3]))
            out = runner.part(y, first * written, count * written)
            if self._pool:
                pool = self._pool.over("x", window.positions)
                self._convolve_and_pool(runner, codes, out, count, window, pool)
            elif is_transposed:
                sums = runner.workspace("output", out.size, FLOAT32)
                self._convolve(runner, codes, sums, window)
                transpose(sums, out, (count, pixels, self._outputs), runner=runner)
            else:
                self._convolve(runner, codes, out, window)

    def _quantized(self, runner: Planned, x: Slot) -> Slot:
        rule, (scale, zero, _) = self._scaling.rule, self._scaling.on(HOST)
        codes = runner.workspace("codes", x.size, rule.format.dtype)
        job = Job(rule.quantize, (x,), (codes,), BlockScale(scale, zero), Shared(None))
        operands = rule.operands(runner.planner, COMPUTE_DTYPE[x.dtype])
        runner.planner.map(job._replace(operands=operands))
        return codes

    def _interleaved(self, runner: Planned, planes: Slot, shape: Shape) -> Slot:
        codes = runner.workspace("input", planes.size, planes.dtype)
        transpose(planes, codes, shape, runner=runner)
        return codes

    def _convolve(self, runner: Planned, codes: Slot, out: Slot, window: Window) -> None:
        stage = self._product.stage(self._affine, Goal())
        self._product.run(stage, self._affine, codes, out, window, runner)

    def _convolve_and_pool(
        self, runner: Planned, codes: Slot, out: Slot, images: int, window: Window, pool: Window
    ) -> None:
        """An image that is too large is cut into bands of rows."""
        # The values in a row of each.
        read = window.columns.size * self._inputs
        summed, written = (each.columns.positions * self._outputs for each in (window, pool))
        height = pool.rows.positions
        if images == 1:
            height = even_length(height, _most_items(4 * summed * pool.rows.stride))
        for middle, target, band in pool.rows.parts(height):
            source, rows = window.rows.part(middle.start, middle.stop - middle.start)
            sums = runner.workspace("output", images * rows.positions * summed, FLOAT32)
            own = runner.part(codes, source.start * read, images * rows.size * read)
            self._convolve(runner, own, sums, window._replace(rows=rows))
            result = runner.part(out, target.start * written, images * band.positions * written)
            pool_floats(runner, sums, result, self._outputs, pool._replace(rows=band))


def _most_items(item_bytes: int) -> int:
    return _BYTES_PER_THREAD * thread_limit() // max(item_bytes, 1)
