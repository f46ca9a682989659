"""The functions that apply given qparams."""

from __future__ import annotations

from typing import Any, Literal, overload

import numpy as np

from nbquant._arithmetic import elementwise
from nbquant._arithmetic.equation import BlockScale, Shared
from nbquant._arithmetic.rounding import noise_key
from nbquant._arithmetic.statistics import IntegerExtremes
from nbquant._arithmetic.step import as_operand
from nbquant._backend.device import Device
from nbquant._backend.job import Array, Job, memory_order
from nbquant._backend.planner import Planner, Slot
from nbquant._base import checks
from nbquant._base.blocks import grid_of
from nbquant._base.dtypes import BOOL, COMPUTE_DTYPE, UINT8, unsigned
from nbquant._base.eager import eager
from nbquant._base.formats import Codebook, Float, Format
from nbquant._base.typing import ArrayLike, ArrayT, FloatDType, Integer, Operand, Out
from nbquant._interop.arrays import Source, lazy_version, plan_per_block, result_dtype, take_typed
from nbquant._ops.chunks import fixed_seed, map_chunks
from nbquant._ops.feedback import targets_for
from nbquant._ops.hessian import HasHessian, checked_hessian
from nbquant._values.qparams import QParams, scaling_of
from nbquant._values.scaling import Form, Scaling, check_scale_shape

#: Up to this size, NumPy's two passes over codes take less time than one threaded kernel.
_CACHED_BYTES = 4 << 20
UNPACK_ADVICE = ": if they are packed, unpack them first"


@eager
def quantize(
    x: ArrayLike[ArrayT],
    qp: QParams,
    *,
    hessian: Operand | HasHessian | None = None,
    seed: Integer | None = None,
    out: Out[ArrayT] = None,
) -> ArrayT:
    """The code of each value: `clamp(round(x / scale) + zero_point)`.

    Out of range saturates by sign. NaN stays NaN if the format has it, else gets the lowest code.
    `seed` fixes stochastic rounding, here and in every function that takes one.

    With `hessian`, `x` is a layer's weight, and later columns make up for the rounding of earlier
    ones. It is an `InputObserver`, or the mean of `outer(inputs, inputs)`. No row's output error on
    those inputs is larger than without it, but codes may differ between machines.

    Returns an array of `qp.format.dtype` in the shape of `x`, lazily if `x` is a Dask array. Raises
    `TypeError` unless `x` holds floats, and `ValueError` if the scale's shape does not fit it.

    >>> qp = nq.QParams("int8", scale=0.5)
    >>> nq.quantize([1.0, 1.25, 100.0], qp)
    array([  2,   2, 127], dtype=int8)
    """
    if hessian is not None:
        return _quantize_with_feedback(x, qp, hessian, fixed_seed(seed, qp), out)
    if lazy_version(x):
        return map_chunks(quantize, "x", x, qp, out, seed=fixed_seed(seed, qp))
    (device, array), scaling = take_typed("x", x, COMPUTE_DTYPE), scaling_of(qp)
    rule = scaling.rule
    return _apply_and_deliver(rule.quantize, scaling, device, array, rule.format.dtype, seed, out)


def _quantize_with_feedback(x: Any, qp: QParams, given: Any, seed: Integer | None, out: Any) -> Any:
    source, scaling = Source("x", x, keep_order=False), scaling_of(qp)
    device, step, hessian = source.device, scaling.rule.quantize, checked_hessian(given)
    assert hessian is not None
    hessian.check_fits(device, source.array)
    codes = source.result(scaling.rule.format.dtype, out)
    targets = targets_for(device, source.array, scaling, hessian, key_for(step, seed, device))
    return source.deliver(apply_step(step, scaling, device, targets, seed, y=codes), out)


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
    rule = scaling.rule
    (device, codes), dtype = take_typed("q", q, rule.code_dtypes), result_dtype(dtype, out)
    largest = _check_codes_or_defer(device, codes, scaling)
    step = elementwise.Dequantize(rule.method, COMPUTE_DTYPE[dtype], largest)
    return _apply_and_deliver(step, scaling, device, codes, dtype, None, out)


def _check_codes_or_defer(device: Device, codes: Array, scaling: Scaling) -> int | None:
    """A GPU would have to wait for the check, so its kernel gets the largest byte to accept."""
    format, largest = scaling.rule.format, scaling.rule.largest_byte
    if isinstance(format, Codebook):
        if device.is_host:
            check_codes("q", device, codes, 0, len(format.values) - 1, UNPACK_ADVICE)
    elif largest is not None and _may_be_packed(codes, scaling):
        if not device.is_host:
            return largest
        if codes.max(initial=0) > largest:
            name = f"q, as uint8 codes of {format},"
            check_codes(name, device, codes, 0, largest, UNPACK_ADVICE)
    return None


def _may_be_packed(codes: Array, scaling: Scaling) -> bool:
    """Whether codes are to be checked for being bytes of `pack`."""
    if codes.dtype != UINT8:
        return False
    # Packed rows of these are half as long or less, and would not fit several scales a row.
    is_narrow = scaling.rule.format.bits <= 4 and scaling.rule.format.dtype == UINT8
    return not (is_narrow and grid_of(codes.shape, scaling.granularity).block_shape[-1:] > (1,))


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
    return_mask = return_mask is not False and checks.flag("return_mask", return_mask)
    if lazy_version(x):
        seed = fixed_seed(seed, qp)
        y = map_chunks(fake_quantize, "x", x, qp, out, seed=seed)
        return (y, gradient_mask(x, qp, seed=seed)) if return_mask else y
    (device, array), scaling = take_typed("x", x, COMPUTE_DTYPE), scaling_of(qp)
    if not return_mask:
        return _apply_and_deliver(scaling.rule.round_trip, scaling, device, array, None, seed, out)
    step, source = elementwise.RoundTrip(scaling.rule.method, True), Source.around(device, array)
    y = source.result(array.dtype, out)
    _, mask = apply_step(step, scaling, device, source.array, seed, y=y)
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
    (device, array), scaling = take_typed("x", x, COMPUTE_DTYPE), scaling_of(qp)
    step = elementwise.GradientMask(scaling.rule.method)
    return _apply_and_deliver(step, scaling, device, array, BOOL, seed, out)


@eager
def apply_mask(dy: ArrayLike[ArrayT], mask: Operand, *, out: Out[ArrayT] = None) -> ArrayT:
    """`dy` where `mask` is True and 0 elsewhere, even where `dy` is not finite.

    The result has the dtype of `dy`. Raises `TypeError` unless `mask` is bool, and `ValueError`
    unless it has the shape and device of `dy`.

    >>> nq.apply_mask([3.0, np.inf], np.array([True, False]))
    array([3., 0.])
    """
    source = Source("dy", dy)
    mask = source.companion("mask", mask, (BOOL,))
    dx = source.result(source.array.dtype, out)
    source.device.perform(_plan_masking, (), source.array, mask, dx)
    return source.deliver(dx, out)


def _plan_masking(planner: Planner, dy: Slot, mask: Slot, dx: Slot) -> None:
    planner.map(Job(elementwise.ApplyMask(), (dy, mask), (dx,)))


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
    apply_step(step, scaling, source.device, source.array, seed, y=dx, dy=dy)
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
    device, x = source.device, source.array
    dx, dscale, dzero = apply_step(step, scaling, device, x, seed, dy.dtype, dy=dy, factor=factor)
    return device.export(dx), device.export(dscale), device.export(dzero)


def _apply_and_deliver(
    step: elementwise.RuleStep,
    scaling: Scaling,
    device: Device,
    x: Array,
    dtype: np.dtype | None,
    seed: Integer | None,
    out: Any,
) -> Any:
    """The result of `apply_step` as the caller's type of array, or in `out`."""
    if out is None:
        return device.export(apply_step(step, scaling, device, x, seed, dtype))
    source = Source.around(device, x)
    y = source.result(x.dtype if dtype is None else dtype, out)
    return source.deliver(apply_step(step, scaling, device, source.array, seed, y=y), out)


def apply_step(
    step: elementwise.RuleStep,
    scaling: Scaling,
    device: Device,
    x: Array,
    seed: Integer | None = None,
    dtype: np.dtype | None = None,
    y: Array | None = None,
    dy: Array | None = None,
    factor: int | None = None,
) -> Any:
    """Returns the step's result: `y`, or else a new array of `dtype`, or else of the dtype of `x`.

    A step with a mask or totals returns those too. `y` and `dy` have one dtype, and the memory
    order of `x`.
    """
    key = key_for(step, seed, device) if seed is not None or scaling.rule.is_random else None
    scale, zero, tensor_scale = scaling.for_kernels(device)
    settings = (step, scaling.form, dtype if y is None else y.dtype, y is None)
    return device.perform(_plan_step, settings, x, y, dy, scale, zero, tensor_scale, key, factor)


def _plan_step(
    planner: Planner,
    step: elementwise.RuleStep,
    form: Form,
    dtype: np.dtype | None,
    allocates: bool,
    x: Slot,
    *slots: Any,
) -> Slot | tuple[Slot, ...]:
    y, dy, scale, zero, tensor_scale, key, factor = slots
    (x, order), format = planner.source(x), form.rule.format
    grid = grid_of(x.shape, form.granularity, order, step.indexed, form.chunk.whole)
    check_scale_shape(scale.shape, form.granularity, grid)
    if allocates:
        y = planner.empty(x.shape, x.dtype if dtype is None else dtype, order)
    outputs = [raw_bits(y, format) if isinstance(step, elementwise.Quantize) else y]
    if isinstance(step, elementwise.RoundTrip) and step.with_mask:
        outputs.append(planner.empty(x.shape, BOOL, order))
    if isinstance(step, elementwise.Dequantize):
        x, compute_dtype = raw_bits(x, format), step.dtype
    else:
        compute_dtype = COMPUTE_DTYPE[x.dtype]
    job = Job(
        step,
        (x,) if dy is None else (x, dy),
        tuple(outputs),
        BlockScale(planner.dense(scale, order), zero and planner.dense(zero, order)),
        Shared(tensor_scale, key, form.chunk.origin if step.indexed else None, factor),
        form.rule.operands(planner, compute_dtype),
    )
    totals = [plan_per_block(planner, total, grid, order) for total in planner.run(job, grid)]
    return (*outputs, *totals) if outputs[1:] or totals else y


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
    """The extremes of integer codes, which waits for a GPU. Without codes, `lo > hi`."""
    if device.is_host and 0 < codes.nbytes <= _CACHED_BYTES:
        return int(codes.min()), int(codes.max())
    codes = device.dense(codes, memory_order(codes))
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
