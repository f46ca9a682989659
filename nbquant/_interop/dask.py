"""The public functions on Dask arrays, chunk by chunk.

Every result equals that of the same call on the whole array in memory, however it is chunked.
"""

import copy
import functools
import itertools
import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import dask
import numpy as np
from dask.array.utils import meta_from_array

import nbquant
from nbquant._arithmetic.elementwise import FakeQuantize, GradientMask, Quantize, RuleStep, Shifted
from nbquant._arithmetic.equation import Method
from nbquant._backend.device import Device, Job
from nbquant._base import checks
from nbquant._base.blocks import Granularity, Shape, grid_of
from nbquant._base.dtypes import BOOL, COMPUTE_DTYPE
from nbquant._interop.arrays import Source, take_typed
from nbquant._observers.observer import MinMaxObserver, Observer
from nbquant._observers.state import State
from nbquant._ops.apply import key_for, raw_bits
from nbquant._values.qparams import QParams, Scales
from nbquant.cpu._device import HOST

#: Where a chunk starts and stops along each axis.
Place: TypeAlias = Sequence[tuple[int, int]]
#: A graph holds this rather than a step, which would not be interned once it was unpickled.
MakeStep: TypeAlias = Callable[[Method], RuleStep]

#: How many observers one task merges.
_FAN_IN = 8


def quantize(x: Any, qp: QParams, seed: int | None, out: Any) -> Any:
    return _map_step(Quantize, checks.instance("qp", qp, QParams).format.dtype, x, qp, seed, out)


def fake_quantize(x: Any, qp: QParams, return_mask: bool, seed: int | None, out: Any) -> Any:
    make_step, seed = functools.partial(FakeQuantize, with_mask=False), _fixed(seed, qp)
    y = _map_step(make_step, x.dtype.newbyteorder("="), x, qp, seed, out)
    return (y, gradient_mask(x, qp, seed, None)) if checks.flag("return_mask", return_mask) else y


def gradient_mask(x: Any, qp: QParams, seed: int | None, out: Any) -> Any:
    return _map_step(GradientMask, BOOL, x, qp, seed, out)


def dequantize(q: Any, qp: QParams, dtype: Any, out: Any) -> Any:
    return _map_chunks(functools.partial(_dequantize_chunk, dtype), "q", q, qp, out)


def _dequantize_chunk(dtype: Any, chunk: Any, qp: QParams, place: Place) -> Any:
    return nbquant.dequantize(chunk, qp, dtype)


def map_rows(function: Callable[..., Any], name: str, x: Any, out: Any, **options: Any) -> Any:
    """Applies `encode` or `decode` to whole rows: chunks along the last axis are joined."""
    _check_lazy_call(name, x, out)
    no_rows = np.zeros((0, x.shape[-1]) if x.ndim else (), x.dtype)
    sample = function(no_rows, **options)
    x = x.rechunk({-1: -1})
    return x.map_blocks(
        functools.partial(_rows_of_chunk, function, options),
        chunks=(*x.chunks[:-1], sample.shape[-1:]),
        meta=meta_from_array(x, dtype=sample.dtype),
    )


def _rows_of_chunk(
    function: Callable[..., Any], options: dict[str, Any], chunk: Any, block_info: Any = None
) -> Any:
    try:
        return function(chunk, **options)
    except ValueError as error:
        start = tuple(start for start, _ in block_info[0]["array-location"])
        raise ValueError(f"in the chunk that starts at index {start}, {error}") from None


def _fixed(seed: int | None, qp: QParams) -> int | None:
    """A lazy array must have the same values each time that it is computed.

    The seed is part of the graph's keys, so none is drawn unless it will be used.
    """
    needed = checks.instance("qp", qp, QParams).rounding == "stochastic"
    return secrets.randbits(64) if needed and seed is None else seed


def _check_lazy_call(name: str, x: Any, out: Any = None) -> None:
    if out is not None:
        raise TypeError("out must be None for a Dask array, whose result is lazy")
    if isinstance(x._meta, np.ma.MaskedArray):
        raise TypeError(f"{name} must not have masked chunks: call dask.array.ma.filled")
    if math.isnan(x.size):
        raise ValueError(f"{name} must have chunks of known sizes: call compute_chunk_sizes()")


def _map_chunks(function: Callable[..., Any], name: str, x: Any, qp: QParams, out: Any) -> Any:
    """Applies `function(chunk, its qparams, its place)` lazily, and keeps the chunks of `x`."""
    _check_lazy_call(name, x, out)
    checks.instance("qp", qp, QParams)._check_fits(grid_of(x.shape, qp._granularity))
    # A call on no values checks the other arguments now, rather than on a worker.
    nowhere = [(0, 0)] * x.ndim
    sample = function(np.zeros((0,) * x.ndim, x.dtype), _qparams_at(qp, nowhere), nowhere)
    result = _cut_at_blocks(x, qp._granularity).map_blocks(
        functools.partial(_map_chunk, function),
        dask.delayed(qp, pure=True, traverse=False),
        meta=meta_from_array(x, dtype=sample.dtype),
    )
    return result.rechunk(x.chunks)


def _map_chunk(
    function: Callable[..., Any], chunk: Any, qp: QParams, block_info: Any = None
) -> Any:
    place = block_info[0]["array-location"]
    return function(chunk, _qparams_at(qp, place), place)


def _cut_at_blocks(x: Any, granularity: Granularity) -> Any:
    """Splits chunks until, along each axis, each lies within one block or holds only whole ones.

    Nothing is joined, so no data moves between workers.
    """
    chunks = []
    for sizes, length in zip(x.chunks, granularity.lengths(x.shape), strict=True):
        *inner, end = itertools.accumulate(sizes)
        cuts = {0, *inner, end}
        if length is not None:
            cuts |= {at - at % length for at in inner}
            cuts |= {min(at + -at % length, end) for at in inner}
        chunks.append(tuple(np.diff(sorted(cuts)).tolist()) or (0,))
    return x.rechunk(tuple(chunks))


def _blocks_at(granularity: Granularity, place: Place) -> tuple[tuple[int, int], ...]:
    """Where the scales of a chunk from `_cut_at_blocks` start and stop, along each axis."""
    lengths = granularity.lengths(tuple(stop for _, stop in place))
    return tuple(
        (0, 1) if length is None else (start // length, -(-stop // length))
        for (start, stop), length in zip(place, lengths, strict=True)
        if length is not None or granularity.block is not None
    )


def _index(place: Place) -> tuple[Any, ...]:
    return (*itertools.starmap(slice, place), ...)


def _qparams_at(qp: QParams, place: Place) -> QParams:
    index = _index(_blocks_at(qp._granularity, place))
    block, zero, tensor = qp._on(HOST)
    scales = Scales(block[index], zero if zero is None else zero[index], tensor)
    return QParams._trusted(qp._rule, qp._granularity, qp._scale_format, HOST, scales)


def _map_step(
    make_step: MakeStep, dtype: np.dtype, x: Any, qp: QParams, seed: int | None, out: Any
) -> Any:
    run = functools.partial(_run_step, make_step, dtype, x.shape, _fixed(seed, qp))
    return _map_chunks(run, "x", x, qp, out)


def _run_step(
    make_step: MakeStep,
    dtype: np.dtype,
    whole: Shape,
    seed: int | None,
    chunk: Any,
    qp: QParams,
    place: Place,
) -> Any:
    """Unlike the public functions, lets stochastic rounding see positions in the whole array."""
    source, step = Source("x", chunk), make_step(qp._rule.method)
    grid = grid_of(source.array.shape, qp._granularity, source.order, step.indexed, whole)
    scale, zero, tensor_scale = qp._for_grid(source.device, grid, source.order)
    result = source.result(dtype)
    output = raw_bits(result, qp.format) if isinstance(step, Quantize) else result
    uniform = (tensor_scale, key_for(step, seed, source.device))
    operands = qp._rule.operands(source.device, source.compute_dtype)
    job = Job(step, (source.array,), (output,), (scale, zero), uniform, operands)
    if step.indexed:
        origin = sum(start * math.prod(whole[i + 1 :]) for i, (start, _) in enumerate(place))
        job = job._replace(step=Shifted(step), uniform=(*job.uniform, origin))
    source.device.run(job, grid)
    return source.deliver(result)


def observed(observer: Observer, x: Any) -> tuple[Device, State | None, int]:
    """`Observer._observed`, with all of `x` as one batch."""
    if not observer._takes_chunks():
        raise TypeError(
            f"x must be in memory, not a Dask array: {type(observer).__name__} reads whole "
            "batches, and defines no _after_chunks"
        )
    _check_lazy_call("x", x)
    take_typed("x", np.zeros(0, x.dtype), COMPUTE_DTYPE)
    grid = grid_of(x.shape, observer.scheme._granularity)
    if not grid.size:
        return observer._device, observer._state, 0
    before = observer._state_for(HOST, grid.scale_shape, "x")
    batch = _reduce(MinMaxObserver(observer.scheme), x, grid.scale_shape)

    def reread(start: State) -> State:
        return _reduce(copy.copy(observer).reset(), x, grid.scale_shape, start.min, start.max)

    after = observer._after_chunks(before, observer._observe(HOST, before, batch), reread)
    return HOST, after, int(batch.nonfinite.sum())


def _reduce(empty: Observer, x: Any, scale_shape: Shape, *start: np.ndarray) -> State:
    """The state of an `empty` observer after `x`. It begins with the range `start`, if given."""
    granularity = empty.scheme._granularity
    x = _cut_at_blocks(x, granularity)
    places = itertools.product(
        *(itertools.pairwise(itertools.accumulate(sizes, initial=0)) for sizes in x.chunks)
    )
    by_blocks = defaultdict(list)
    for place, chunk in zip(places, x.to_delayed().flat, strict=True):
        blocks = _blocks_at(granularity, place)
        ends = (end[_index(blocks)] for end in start)
        by_blocks[blocks].append(dask.delayed(_observe_chunk)(empty, chunk, *ends))
    merged = dask.compute(*map(_merge_tree, by_blocks.values()))
    parts = [State(**observer.state_dict()) for observer in merged]
    state = empty._empty_state(scale_shape)
    dtype = parts[0].min.dtype
    state = state._replace(min=state.min.astype(dtype), max=state.max.astype(dtype))
    for blocks, part in zip(by_blocks, parts, strict=True):
        for array, piece in zip(state, part, strict=True):
            if array is not None:
                array[_index(blocks)] = piece
    return state


def _observe_chunk(empty: Observer, chunk: Any, *start: np.ndarray) -> Observer:
    observer = copy.copy(empty)
    if start:
        observer._state = empty._empty_state(start[0].shape)._replace(
            min=start[0].copy(), max=start[1].copy()
        )
    # The caller warns of skipped values, once.
    observer._device, observer._state, _ = observer._observed(chunk)
    return observer


def _merge_tree(observers: list[Any]) -> Any:
    while len(observers) > 1:
        groups = (observers[i : i + _FAN_IN] for i in range(0, len(observers), _FAN_IN))
        observers = [dask.delayed(_merge)(*group) for group in groups]
    return observers[0]


def _merge(*observers: Any) -> Observer:
    return functools.reduce(lambda first, second: first.merge(second), observers)
