"""The functions that choose qparams from data."""

from typing import Any

import numpy as np

from nbquant._arithmetic.clipping import KeepBetter, SquaredError
from nbquant._arithmetic.elementwise import FakeQuantize, Quantize, RuleStep
from nbquant._arithmetic.scales import ChooseTensorScale
from nbquant._arithmetic.statistics import Extremes, KeysToFloats, LargestMagnitude
from nbquant._arithmetic.step import as_operand
from nbquant._backend.device import Array, Device, Job
from nbquant._base import checks
from nbquant._base.blocks import Block, Granularity, Grid, grid_of
from nbquant._base.dtypes import FLOAT32
from nbquant._base.eager import eager
from nbquant._interop.arrays import Source
from nbquant._ops.apply import key_for, raw_bits
from nbquant._values.qparams import QParams, Quantized, Scales
from nbquant._values.rule import checked_rule
from nbquant._values.scheme import Scheme


@eager
def minmax(x: Any, axis: int | None = None, block: Block = None) -> tuple[Any, Any]:
    """The smallest and largest finite value of each block, in the shape of its scale.

    As in `QParams`, `axis` is the axis that is kept. The results are float32, or float64 if `x` is.
    A block with no finite value gives `(inf, -inf)`.
    """
    source = Source("x", x)
    grid = source.grid(Granularity.checked(axis, block))
    dtype = source.compute_dtype
    lo, hi = source.empty_per_block(dtype, grid), source.empty_per_block(dtype, grid)
    finish = Job(KeysToFloats(), (), (lo, hi))
    source.device.reduce(Job(Extremes(dtype), (source.array,)), grid, finish)
    return source.deliver(lo), source.deliver(hi)


@eager
def choose_qparams(x: Any, scheme: Scheme) -> QParams:
    """The qparams that `scheme` gives the finite values of `x`."""
    source = Source("x", x)
    grid = source.grid(_checked(scheme)._granularity)
    return _as_qparams(source, scheme, grid, _choose(source, scheme, grid))


@eager
def quantize_dynamic(x: Any, scheme: Scheme, *, seed: int | None = None) -> Quantized:
    """`quantize` with `choose_qparams(x, scheme)`, reading `x` once if its blocks fit in cache."""
    source, rule = Source("x", x), _checked(scheme)._rule
    codes = source.result(rule.format.dtype)
    step, output = Quantize(rule.method), raw_bits(codes, rule.format)
    grid, scales = _run_dynamic(step, source, scheme, output, seed)
    return Quantized(source.deliver(codes), _as_qparams(source, scheme, grid, scales))


@eager
def fake_quantize_dynamic(
    x: Any, scheme: Scheme, *, seed: int | None = None, out: Any = None
) -> Any:
    """`fake_quantize` with `choose_qparams(x, scheme)`, fused like `quantize_dynamic`."""
    source, rule = Source("x", x), _checked(scheme)._rule
    y = source.result(source.array.dtype, out)
    _run_dynamic(FakeQuantize(rule.method, False), source, scheme, y, seed)
    return source.deliver(y, out)


def scales_from_range(device: Device, scheme: Scheme, lo: Array, hi: Array) -> Scales:
    """The scales for blocks whose extremes are known, in their shape. Both are in C order."""
    tensor_scale = _tensor_scale(device, scheme, (lo, hi), lo.dtype)
    scale, zero, _ = _scales_from(device, scheme, (lo, hi), lo.dtype, tensor_scale)
    return Scales(
        scale.reshape(lo.shape), zero if zero is None else zero.reshape(lo.shape), tensor_scale
    )


def _checked(scheme: Any) -> Scheme:
    return checks.instance("scheme", scheme, Scheme)


def _run_dynamic(
    step: RuleStep, source: Source, scheme: Scheme, output: Array, seed: int | None
) -> tuple[Grid, Scales]:
    device, inputs, key = source.device, (source.array,), key_for(step, seed, source.device)
    grid, dtype = source.grid(scheme._granularity, step.indexed), source.compute_dtype
    if scheme.clip_search:
        scales = _choose(source, scheme, grid)
    else:
        tensor_scale = _tensor_scale(device, scheme, inputs, dtype)
        scales = _empty_scales(device, scheme, grid.blocks, tensor_scale)
    operands = scheme._rule.operands(device, dtype)
    job = Job(step, inputs, (output,), (scales.block, scales.zero), (scales.tensor, key), operands)
    if scheme.clip_search:
        device.run(job, grid)
    else:
        device.run_dynamic(scheme._statistic(dtype), _choosing(scheme, scales, dtype), job, grid)
    return grid, scales


def _choose(source: Source, scheme: Scheme, grid: Grid) -> Scales:
    device, dtype = source.device, source.compute_dtype
    measure = Job(scheme._statistic(dtype), (source.array,))
    tensor_scale = _tensor_scale(device, scheme, measure.inputs, dtype)
    if scheme.clip_search:
        return _search_clipping(source, scheme, grid, device.run(measure, grid), tensor_scale)
    scales = _empty_scales(device, scheme, grid.blocks, tensor_scale)
    device.reduce(measure, grid, _choosing(scheme, scales, dtype))
    return scales


def _search_clipping(
    source: Source, scheme: Scheme, grid: Grid, statistics: tuple[Array, ...], tensor_scale: Array
) -> Scales:
    """Keeps, for each block, the fraction of its range that gives the least squared error."""
    device, dtype, rule = source.device, source.compute_dtype, scheme._rule
    # Stochastic rounding is judged by nearest rounding, so that the choice needs no seed.
    rounding = "nearest_even" if rule.rounding == "stochastic" else rule.rounding
    rule = checked_rule(rule.format, rounding, rule.arithmetic, True)
    operands = rule.operands(device, dtype)
    measure = Job(
        SquaredError(rule.method), (source.array,), (), (), (tensor_scale, None), operands
    )

    def attempt(kept: float) -> tuple[Scales, tuple[Array, ...]]:
        fraction = as_operand(kept, FLOAT32)
        scales = _scales_from(device, scheme, statistics, dtype, tensor_scale, fraction)
        per_block = (scales.block, scales.zero, *statistics)
        errors = device.run(measure._replace(per_block=per_block), grid)
        return scales, (*errors, *_chosen(scales))

    scales, best = attempt(1.0)
    for kept in np.linspace(1.0, 0.5, scheme.clip_search + 1)[1:]:
        device.map(Job(KeepBetter(), (*best, *attempt(kept)[1]), best))
    return scales


def _scales_from(
    device: Device,
    scheme: Scheme,
    statistics: tuple[Array, ...],
    dtype: np.dtype,
    tensor_scale: Array,
    *kept: int,
) -> Scales:
    scales = _empty_scales(device, scheme, statistics[0].size, tensor_scale)
    device.map(_choosing(scheme, scales, dtype, *kept)._replace(inputs=statistics))
    return scales


def _choosing(scheme: Scheme, scales: Scales, dtype: np.dtype, *kept: int) -> Job:
    """The job that fills `scales`, once it has statistics of `dtype` as its inputs."""
    uniform = (scales.tensor, *kept)
    return Job(scheme._choose, (), _chosen(scales), (), uniform, scheme._limits(dtype))


def _chosen(scales: Scales) -> tuple[Array, ...]:
    return (scales.block,) if scales.zero is None else (scales.block, scales.zero)


def _empty_scales(device: Device, scheme: Scheme, blocks: int, tensor_scale: Array) -> Scales:
    zero_dtype = scheme._choose.zero_dtype
    zero = None if zero_dtype is None else device.empty((blocks,), zero_dtype)
    return Scales(device.empty((blocks,), FLOAT32), zero, tensor_scale)


def _tensor_scale(
    device: Device, scheme: Scheme, arrays: tuple[Array, ...], dtype: np.dtype
) -> Array | None:
    """The scheme's tensor scale for the values in `arrays`."""
    if scheme.tensor_scale is False:
        return None
    if scheme.tensor_scale is not True:
        return device.upload(np.array(scheme.tensor_scale, FLOAT32))
    grid = grid_of((arrays[0].size,))
    magnitudes = tuple(device.run(Job(LargestMagnitude(dtype), (a,)), grid)[0] for a in arrays)
    result = device.empty((), FLOAT32)
    limits = scheme._tensor_scale_limits(dtype)
    device.map(Job(ChooseTensorScale(), magnitudes, (result,), operands=limits))
    return result


def _as_qparams(source: Source, scheme: Scheme, grid: Grid, scales: Scales) -> QParams:
    scale, zero = (a if a is None else source.per_block(a, grid) for a in scales[:2])
    return qparams_of(scheme, source.device, Scales(scale, zero, scales.tensor))


def qparams_of(scheme: Scheme, device: Device, scales: Scales) -> QParams:
    return QParams._trusted(scheme._rule, scheme._granularity, scheme._scale_dtype, device, scales)
