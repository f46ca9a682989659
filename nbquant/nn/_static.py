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
from nbquant.nn._pooling import pool_floats
from nbquant.nn._product import Goal, filter_product
from nbquant.nn._runners import Planned
from nbquant.nn._transpose import transpose
from nbquant.nn._window import Sliding, Window, checked_filters, even_length

#: About the most codes, or bytes of sums, that a thread has at a time.
_BYTES_PER_THREAD = 1 << 19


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
        self._product = filter_product(filters, groups, bias, "onnxruntime")
        self._scaling, self._affine = scaling_of(qparams), _operands.affine("qparams", qparams)

    def result_shape(self, shape: Shape) -> Shape:
        """Both shapes are NCHW."""
        _images.as_images("x", np.broadcast_to(0, shape), "NCHW", self._inputs)
        size = self._sliding.over("x", shape[2:]).positions
        return (
            shape[0],
            self._outputs,
            *(self._pool.over("x", size).positions if self._pool else size),
        )

    def routine(self, shape: Shape, dtype: np.dtype, orders: Orders) -> Callable[[int, int], None]:
        """It takes the addresses of an input and of a float32 result, which are dense."""
        assert orders.result or self._pool is None
        arrays = (math.prod(shape), dtype), (math.prod(self.result_shape(shape)), FLOAT32)
        return on_addresses(functools.partial(self._plan, shape, orders), *arrays)

    def _plan(self, shape: Shape, orders: Orders, planner: Planner, x: Slot, y: Slot) -> None:
        runner, window, images = Planned(planner), self._sliding.over("x", shape[2:]), shape[0]
        pixels = math.prod(window.positions)
        read, written = math.prod(shape[1:]), math.prod(self.result_shape(shape)[1:])
        is_staged = self._pool is not None or not orders.result
        most = (
            _BYTES_PER_THREAD
            * thread_limit()
            // max(read, is_staged * 4 * pixels * self._outputs, 1)
        )
        together = even_length(images, most)
        for first in range(0, images, together):
            count = min(together, images - first)
            codes = self._quantized(
                runner, runner.part(x, first * read, count * read), count, orders.input
            )
            out = runner.part(y, first * written, count * written)
            if self._pool is not None:
                self._pooled(
                    runner, codes, out, count, window, self._pool.over("x", window.positions)
                )
            elif orders.result or min(pixels, self._outputs) == 1:
                self._convolve(runner, codes, out, window)
            else:
                sums = runner.workspace("output", out.size, FLOAT32)
                self._convolve(runner, codes, sums, window)
                transpose(sums, out, (count, pixels, self._outputs), runner=runner)

    def _quantized(self, runner: Planned, x: Slot, images: int, is_interleaved: bool) -> Slot:
        """The codes, with the channels of a pixel together."""
        rule, (scale, zero, _), dtype = (
            self._scaling.rule,
            self._scaling.on(HOST),
            self._affine.format.dtype,
        )
        codes = runner.workspace("codes", x.size, dtype)
        operands = rule.operands(runner.planner, COMPUTE_DTYPE[x.dtype])
        runner.planner.map(
            Job(rule.quantize, (x,), (codes,), BlockScale(scale, zero), Shared(None), operands)
        )
        if is_interleaved:
            return codes
        interleaved = runner.workspace("input", x.size, dtype)
        transpose(
            codes,
            interleaved,
            (images, self._inputs, x.size // (images * self._inputs)),
            runner=runner,
        )
        return interleaved

    def _convolve(self, runner: Planned, codes: Slot, out: Slot, window: Window) -> None:
        stage = self._product.stage(self._affine, Goal())
        self._product.run(stage, self._affine, codes, out, window, runner)

    def _pooled(
        self, runner: Planned, codes: Slot, out: Slot, images: int, window: Window, pool: Window
    ) -> None:
        """An image that is too large is cut into bands of rows."""
        read, summed, written = (
            window.columns.size * self._inputs,
            window.columns.positions * self._outputs,
            pool.columns.positions * self._outputs,
        )
        most = _BYTES_PER_THREAD * thread_limit() // (4 * summed * pool.rows.stride)
        height = pool.rows.positions if images > 1 else even_length(pool.rows.positions, most)
        for middle, target, pooled_rows in pool.rows.parts(height):
            source, rows = window.rows.part(middle.start, middle.stop - middle.start)
            sums = runner.workspace("output", images * rows.positions * summed, FLOAT32)
            own = runner.part(codes, source.start * read, images * rows.size * read)
            self._convolve(runner, own, sums, window._replace(rows=rows))
            result = runner.part(
                out, target.start * written, images * pooled_rows.positions * written
            )
            pool_floats(runner, sums, result, self._outputs, pool._replace(rows=pooled_rows))
