"""The functions that apply given qparams."""

from __future__ import annotations

from typing import Literal, overload

import numpy as np

from nbquant._arithmetic import elementwise
from nbquant._arithmetic.equation import BlockScale, Shared
from nbquant._arithmetic.rounding import noise_key
from nbquant._arithmetic.statistics import IntegerExtremes
from nbquant._arithmetic.step import as_operand
from nbquant._backend.device import Array, Device, Job
from nbquant._base import checks
from nbquant._base.blocks import grid_of
from nbquant._base.dtypes import BOOL, COMPUTE_DTYPE, INTEGERS, UINT8, unsigned
from nbquant._base.eager import eager
from nbquant._base.formats import Codebook, Float, Format, Int
from nbquant._base.typing import ArrayLike, ArrayT, FloatDType, Integer, Operand, Out
from nbquant._interop.arrays import Source, lazy_version
from nbquant._ops.chunks import fixed_seed, map_chunks
from nbquant._values.qparams import QParams, scaling_of
from nbquant._values.scaling import Scaling

#: Up to this size, NumPy's two passes over codes take less time than one threaded kernel.
_CACHED_BYTES = 4 << 20
UNPACK_ADVICE = ": if they are packed, unpack them first"


@eager
def quantize(
    x: ArrayLike[ArrayT], qp: QParams, *, seed: Integer | None = None, out: Out[ArrayT] = None
) -> ArrayT:
    """The code of each value: `clamp(round(x / scale) + zero_point)`.

    Out of range saturates by sign. NaN stays NaN if the format has it, else gets the lowest code.
    `seed` fixes stochastic rounding, here and in every function that takes one.

    Returns an array of `qp.format.dtype` in the shape of `x`, lazily if `x` is a Dask array. Raises
    `TypeError` unless `x` holds floats, and `ValueError` if the scale's shape does not fit it.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> nq.quantize([1.0, 1.25, 100.0], qp)
    array([  2,   2, 127], dtype=int8)
    """
    if lazy_version(x):
        return map_chunks(quantize, "x", x, qp, out, seed=fixed_seed(seed, qp))
    source, scaling = Source("x", x), scaling_of(qp)
    step = elementwise.Quantize(scaling.rule.method)
    codes = source.result(qp.format.dtype, out)
    apply_step(step, source, scaling, (raw_bits(codes, qp.format),), seed)
    return source.deliver(codes, out)


@eager
def dequantize(
    q: ArrayLike[ArrayT], qp: QParams, dtype: FloatDType | None = None, *, out: Out[ArrayT] = None
) -> ArrayT:
    """The value of each code, `(q - zero_point) * scale`, as `dtype`: float32, or that of `out`.

    Integer and codebook codes may have any integer dtype, and float codes may be unsigned bits.
    Packed bytes are refused, by their shape or their range. On a GPU the latter read as NaN.

    `dtype` is float16, bfloat16, float32 or float64. A Dask array gives a lazy result. Raises
    `TypeError` if `q` cannot hold codes of the format, and `ValueError` if the scale's shape does
    not fit it.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> nq.dequantize(np.int8([2, -3]), qp)
    array([ 1. , -1.5], dtype=float32)
    """
    if lazy_version(q):
        return map_chunks(dequantize, "q", q, qp, out, dtype=dtype)
    scaling = scaling_of(qp)
    format = scaling.rule.format
    source = Source("q", q, code_dtypes(format))
    dtype = source.result_dtype(dtype, out)
    largest = largest_byte(format) if _may_be_packed(source, scaling) else None
    if source.device.is_host:
        _check_stored_codes(source, format, largest)
        largest = None
    y, dtype = source.result(dtype, out), COMPUTE_DTYPE[dtype]
    source.array = raw_bits(source.array, format)
    apply_step(
        elementwise.Dequantize(scaling.rule.method, dtype, largest),
        source,
        scaling,
        (y,),
        dtype=dtype,
    )
    return source.deliver(y, out)


def code_dtypes(format: Format) -> tuple[np.dtype, ...]:
    """Those that the codes of a format may have."""
    return (format.dtype, unsigned(format.dtype)) if isinstance(format, Float) else INTEGERS


def _may_be_packed(source: Source, scaling: Scaling) -> bool:
    """Whether codes are to be checked for being bytes of `pack`. A codebook's always are."""
    format = scaling.rule.format
    if source.array.dtype != UINT8 or isinstance(format, Codebook):
        return False
    # Packed rows of these are half as long or less, and would not fit several scales a row.
    is_narrow = format.bits <= 4 and format.dtype == UINT8
    return not (is_narrow and source.grid(scaling.granularity).block_shape[-1:] > (1,))


def largest_byte(format: Format) -> int | None:
    """The largest uint8 that is a code, or None for any. A larger one is most likely packed."""
    bits = format.bits - (isinstance(format, Int) and format.signed)
    # Qparams that were chosen with `reduce_range` also serve codes of all eight bits.
    is_reduced = isinstance(format, Int) and not format.signed and bits == 7
    return None if bits > 7 or is_reduced else (1 << bits) - 1


def _check_stored_codes(source: Source, format: Format, largest: int | None) -> None:
    codes, advice = source.array, UNPACK_ADVICE
    if isinstance(format, Codebook):
        check_codes("q", source.device, codes, 0, len(format.values) - 1, advice)
    elif largest is not None and codes.max(initial=0) > largest:
        check_codes(f"q, as uint8 codes of {format},", source.device, codes, 0, largest, advice)


@overload
def fake_quantize(
    x: ArrayLike[ArrayT],
    qp: QParams,
    *,
    return_mask: Literal[False] = False,
    seed: Integer | None = None,
    out: Out[ArrayT] = None,
) -> ArrayT: ...
@overload
def fake_quantize(
    x: ArrayLike[ArrayT],
    qp: QParams,
    *,
    return_mask: Literal[True],
    seed: Integer | None = None,
    out: Out[ArrayT] = None,
) -> tuple[ArrayT, ArrayT]: ...
@overload
def fake_quantize(
    x: ArrayLike[ArrayT],
    qp: QParams,
    *,
    return_mask: bool,
    seed: Integer | None = None,
    out: Out[ArrayT] = None,
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
@eager
def fake_quantize(
    x: ArrayLike[ArrayT],
    qp: QParams,
    *,
    return_mask: bool = False,
    seed: Integer | None = None,
    out: Out[ArrayT] = None,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """`dequantize(quantize(x, qp), qp)` in the dtype of `x`, bit for bit, except that NaN stays.

    With `return_mask`, also returns `gradient_mask(x, qp)` from the same pass.

    Dask arrays, `seed` and errors are as in `quantize`. `out` may be `x`.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> nq.fake_quantize([1.2, 100.0, np.nan], qp)
    array([ 1. , 63.5,  nan])
    """
    return_mask = checks.flag("return_mask", return_mask)
    if lazy_version(x):
        seed = fixed_seed(seed, qp)
        y = map_chunks(fake_quantize, "x", x, qp, out, seed=seed)
        return (y, gradient_mask(x, qp, seed=seed)) if return_mask else y
    source, scaling = Source("x", x), scaling_of(qp)
    step = elementwise.RoundTrip(scaling.rule.method, return_mask)
    y = source.result(source.array.dtype, out)
    if not return_mask:
        apply_step(step, source, scaling, (y,), seed)
        return source.deliver(y, out)
    mask = source.result(BOOL)
    apply_step(step, source, scaling, (y, mask), seed)
    return source.deliver(y, out), source.deliver(mask)


@eager
def gradient_mask(
    x: ArrayLike[ArrayT], qp: QParams, *, seed: Integer | None = None, out: Out[ArrayT] = None
) -> ArrayT:
    """True where the clamp changed nothing, and False for NaN.

    Returns a bool array in the shape of `x`. Dask arrays, `seed` and errors are as in `quantize`.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> nq.gradient_mask([1.2, 100.0, np.nan], qp)
    array([ True, False, False])
    """
    if lazy_version(x):
        return map_chunks(gradient_mask, "x", x, qp, out, seed=fixed_seed(seed, qp))
    source, scaling = Source("x", x), scaling_of(qp)
    step = elementwise.GradientMask(scaling.rule.method)
    mask = source.result(BOOL, out)
    apply_step(step, source, scaling, (mask,), seed)
    return source.deliver(mask, out)


@eager
def apply_mask(dy: ArrayLike[ArrayT], mask: Operand, *, out: Out[ArrayT] = None) -> ArrayT:
    """`dy` where `mask` is True and 0 elsewhere, even where `dy` is not finite.

    The result has the dtype of `dy`. Raises `TypeError` unless `mask` is bool, and `ValueError`
    unless it has the shape and device of `dy`.

    >>> nq.apply_mask([3.0, np.inf], np.array([True, False]))
    array([3., 0.])
    """
    source = Source("dy", dy)
    inputs = (source.array, source.companion("mask", mask, (BOOL,)))
    dx = source.result(source.array.dtype, out)
    source.device.map(Job(elementwise.ApplyMask(), inputs, (dx,)))
    return source.deliver(dx, out)


@eager
def fake_quantize_backward(
    dy: Operand,
    x: ArrayLike[ArrayT],
    qp: QParams,
    *,
    seed: Integer | None = None,
    out: Out[ArrayT] = None,
) -> ArrayT:
    """The straight-through estimator: `apply_mask(dy, gradient_mask(x, qp))` in one pass.

    The result has the dtype of `dy`. With stochastic rounding, pass the `seed` of the forward call.
    Raises `ValueError` unless `dy` has the shape and device of `x`, and what `quantize` raises.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> nq.fake_quantize_backward([3.0, 3.0], [1.2, 100.0], qp)
    array([3., 0.])
    """
    source, scaling = Source("x", x), scaling_of(qp)
    step = elementwise.StraightThrough(scaling.rule.method)
    dy = source.companion("dy", dy, COMPUTE_DTYPE)
    dx = source.result(dy.dtype, out)
    apply_step(step, source, scaling, (dx,), seed, (dy,))
    return source.deliver(dx, out)


@eager
def learnable_backward(
    dy: Operand,
    x: ArrayLike[ArrayT],
    qp: QParams,
    grad_factor: float = 1.0,
    *,
    seed: Integer | None = None,
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """The gradients `(dx, dscale, dzero)` of learned step size quantization (LSQ).

    The last two have the shape of the scale, are multiplied by `grad_factor`, and are float32, or
    float64 if `x` is. They are the same on any number of threads.

    `dx`, `seed` and errors are those of `fake_quantize_backward`. `grad_factor` must be finite.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> nq.learnable_backward([1.0, 1.0], [1.125, 100.0], qp)
    (array([1., 0.]), array(126.75), array(-0.5))
    """
    source, scaling = Source("x", x), scaling_of(qp)
    step = elementwise.LearnableBackward(scaling.rule.method, source.compute_dtype)
    factor = as_operand(checks.finite("grad_factor", grad_factor), source.compute_dtype)
    dy = source.companion("dy", dy, COMPUTE_DTYPE)
    dx = source.result(dy.dtype)
    sums = apply_step(step, source, scaling, (dx,), seed, (dy,), factor)
    grid = source.grid(scaling.granularity)
    dscale, dzero = (source.deliver(source.per_block(total, grid)) for total in sums)
    return source.deliver(dx), dscale, dzero


def apply_step(
    step: elementwise.RuleStep,
    source: Source,
    scaling: Scaling,
    outputs: tuple[Array, ...],
    seed: Integer | None = None,
    more_inputs: tuple[Array, ...] = (),
    factor: int | None = None,
    dtype: np.dtype | None = None,
) -> tuple[Array, ...]:
    """Returns the step's totals. `dtype` is what it computes in, if not what the source does."""
    device, indexed, (whole, origin) = source.device, step.indexed, scaling.chunk
    grid = grid_of(source.array.shape, scaling.granularity, source.order, indexed, whole)
    scale, zero, tensor_scale = scaling.for_grid(device, grid, source.order)
    shared = Shared(tensor_scale, key_for(step, seed, device), origin if indexed else None, factor)
    operands = scaling.rule.operands(device, source.compute_dtype if dtype is None else dtype)
    inputs = (source.array, *more_inputs)
    return device.run(Job(step, inputs, outputs, BlockScale(scale, zero), shared, operands), grid)


def key_for(step: elementwise.RuleStep, seed: Integer | None, device: Device) -> int | None:
    """The noise key if the step is stochastic. Other steps check a seed, and ignore it."""
    if step.indexed and seed is None:
        device.check_can_draw_seed()
    key = noise_key(seed) if step.indexed or seed is not None else None
    return key if step.indexed else None


def raw_bits(codes: Array, format: Format) -> Array:
    """Codes as a kernel sees them: float16 codes must not be mistaken for float16 values."""
    return codes.view(unsigned(codes.dtype)) if isinstance(format, Float) else codes


def code_range(device: Device, codes: Array) -> tuple[int, int]:
    """The extremes of dense integer codes, which waits for a GPU. Without codes, `lo > hi`."""
    if device.is_host and 0 < codes.nbytes <= _CACHED_BYTES:
        return int(codes.min()), int(codes.max())
    lo, hi = device.read_totals(Job(IntegerExtremes(codes.dtype), (codes,)))
    return lo, hi


def check_codes(
    name: str, device: Device, codes: Array, lowest: int, highest: int, advice: str = ""
) -> None:
    lo, hi = code_range(device, codes)
    if codes.size and (lo < lowest or hi > highest):
        codes = device.download(codes)
        index = tuple(np.argwhere((codes < lowest) | (codes > highest))[0].tolist())
        raise ValueError(
            f"{name} must be from {lowest} to {highest}, not {codes[index]} "
            f"at index {index[0] if len(index) == 1 else index}{advice}"
        )
