"""`Scaling`: the record inside a `QParams`, which is how the rest of the package reads one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from nbquant._arithmetic.equation import Shared
from nbquant._arithmetic.scales import StoreScale, WholeScale
from nbquant._backend.device import Device
from nbquant._backend.job import Array, Job
from nbquant._base.blocks import TENSOR, Granularity, Grid, Shape, grid_of
from nbquant._base.dtypes import FLOAT32
from nbquant._values import indexing
from nbquant._values.descriptions import settings_text
from nbquant._values.rule import Rule


class Scales(NamedTuple):
    """The arrays of a `Scaling`, all on one device."""

    #: float32, in the public shape of the scale.
    block: Array
    #: The same shape. None stands for integer zeros.
    zero: Array | None = None
    #: One float32 that multiplies every block's scale.
    tensor: Array | None = None


class Chunk(NamedTuple):
    """Where an array lies in a larger one, whose indices stochastic rounding is to go by."""

    whole: Shape = ()
    #: The C-order index of its first element there.
    origin: int | None = None


_UNCUT = Chunk()


class Form:
    """All of a `Scaling` but its home and the values of its arrays. Make one with `_form`."""

    def __init__(
        self, rule: Rule, granularity: Granularity, chunk: Chunk, *arrays: Hashable
    ) -> None:
        """`arrays` describe the arrays, and only tell forms apart."""
        self.rule = rule
        self.granularity = granularity
        self.chunk = chunk
        self.text = settings_text(rule, granularity)


#: Scalings of one form share their routines.
_form = functools.lru_cache(maxsize=4096)(Form)


class Scaling:
    """Checks nothing and copies nothing, so it can wrap what a kernel has yet to write.

    `home` is the device of `scales`. Never change a field, nor an array.
    """

    __slots__ = (
        *("rule", "granularity", "scale_format", "home", "scales"),
        *("form", "portable", "_copies"),
    )

    def __init__(
        self,
        rule: Rule,
        granularity: Granularity,
        scale_format: np.dtype,
        home: Device,
        scales: Scales,
        chunk: Chunk = _UNCUT,
    ) -> None:
        self.rule = rule
        self.granularity = granularity
        self.scale_format = scale_format
        self.home = home
        self.scales = scales
        block, zero, tensor = scales
        zero_dtype = None if zero is None else zero.dtype
        self.form = _form(rule, granularity, chunk, block.shape, zero_dtype, tensor is None)
        #: The settings as text, and the arrays: plain attributes, for `torch.compile` to read.
        self.portable = self.form.text, home.for_tracing(scales)
        self._copies: dict[Hashable, tuple[Array | None, ...]] = {home.name: scales}

    def with_scales(
        self,
        home: Device,
        scales: Scales,
        granularity: Granularity | None = None,
        chunk: Chunk = _UNCUT,
    ) -> Scaling:
        granularity = granularity or self.granularity
        return Scaling(self.rule, granularity, self.scale_format, home, scales, chunk)

    def moved(self, device: Device, chunk: Chunk = _UNCUT) -> Scaling:
        """The same scaling, with `device` as its home."""
        return self.with_scales(device, self.on(device), chunk=chunk)

    def sliced(self, index: indexing.Index, shape: Shape | None = None) -> Scaling:
        """That of `x[index]`, where `x` has `shape`. Some indices need no shape."""
        items = indexing.checked_items(index)
        if shape is not None:
            self.check_fits(grid_of(shape, self.granularity))
        if self.granularity == TENSOR:
            return self
        counts = self.scales.block.shape
        granularity, places = indexing.indexed(self.granularity, counts, items, shape)
        return self._rearranged(granularity, lambda array: array[places])

    def transposed(self, axes: Any = None) -> Scaling:
        """That of `x.transpose(axes)`."""
        granularity, order = indexing.transposed(self.granularity, self.scales.block.ndim, axes)
        if order is None:
            return self.with_scales(self.home, self.scales, granularity)
        return self._rearranged(granularity, lambda array: array.transpose(order))

    def batched(self, shape: Shape, batch_axes: int) -> Scaling:
        """That of any batch of arrays of `shape`: tiles that span the leading axes."""
        counts = (1,) * batch_axes + grid_of(shape, self.granularity).block_shape
        tiles = Granularity(block=(None,) * batch_axes + self.granularity.lengths(shape))
        return self._rearranged(tiles, lambda array: array.reshape(counts))

    def _rearranged(self, granularity: Granularity, change: Callable[[Any], Any]) -> Scaling:
        """Changes the arrays on the host. Kernels need them dense, so the results are copies."""
        home, (*per_block, tensor) = self.home, self.scales
        block, zero = (
            a if a is None else home.upload(np.array(change(home.download(a)), order="C"))
            for a in per_block
        )
        return self.with_scales(home, Scales(block, zero, tensor), granularity)

    @property
    def nbytes(self) -> int:
        """With the scales in their own format."""
        block, *others = self.scales
        sizes = [a.size * a.dtype.itemsize for a in others if a is not None]
        return int(block.size * self.scale_format.itemsize + sum(sizes))

    def on(self, device: Device) -> Scales:
        """The arrays on `device`, where they are copied once, for its library to read."""
        scales = Scales(*device.fetch_once(self.scales, self.home, self._copies))
        for array in scales:
            if array is not None:
                device.lend(array)
        return scales

    def check_fits(self, grid: Grid) -> None:
        check_scale_shape(self.scales.block.shape, self.granularity, grid)

    def for_kernels(self, device: Device) -> tuple[Array | None, ...]:
        """The three arrays as operands. One scale on the host travels with a launch."""
        if self.home.is_host and (device.is_host or self.scales.block.size == 1):
            return self.scales
        return device.fetch_once(self.scales, self.home, self._copies)

    def whole_scale(self) -> Array:
        """Each block's scale times the tensor scale."""
        block, _, tensor = self.scales
        if tensor is None:
            return block
        return self._mapped(Job(WholeScale(), (), uniform=Shared(tensor)), FLOAT32)

    def stored_scale(self) -> Array:
        return self._mapped(Job(StoreScale(self.scale_format), ()), self.scale_format)

    def _mapped(self, job: Job, dtype: np.dtype) -> Array:
        block = self.home.dense(self.scales.block)
        result = self.home.empty(block.shape, dtype)
        self.home.map(job._replace(inputs=(block,), outputs=(result,)))
        return result

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Those of `QParams.from_stored` that rebuild it, on the host."""
        block, zero, tensor = (None if a is None else self.home.download(a) for a in self.scales)
        stored, rule = np.asarray(block, order="C").astype(self.scale_format), self.rule
        options = {"tensor_scale": tensor, **self.granularity._asdict(), **rule.options}
        return (rule.format, stored, 0 if zero is None else zero), options


def check_scale_shape(shape: Shape, granularity: Granularity, grid: Grid) -> None:
    if shape != grid.scale_shape:
        axis, block = granularity
        raise ValueError(
            f"scale must have shape {grid.scale_shape} for this input with axis={axis} "
            f"and block={block}, not {shape}"
        )
