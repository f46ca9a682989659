"""The kernels that run any `Step`. Each reads its inputs once and writes its outputs once."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nbquant._arithmetic.step import Site, Step, Tally, like
from nbquant._backend.job import Job
from nbquant._base.dtypes import COMPUTE_DTYPE, INT64, UINT32, UINT64
from nbquant._lanes import Buffer, Lanes, concatenate, constant, iota
from nbquant._lanes.control import Variable, loop, when
from nbquant.cuda._compiler import thrifty
from nbquant.cuda._divisor import Divisor, unravel
from nbquant.cuda._plan import Plan
from nbquant.cuda._target import (
    THREADS,
    atomic,
    barrier,
    load,
    move,
    prefetched,
    shared_memory,
    store,
    thread_index,
)
from nbquant.cuda._team import Member, Totals, Visit, exchange_bytes


def sweep(plan: Plan, job: Job, finish: Job | None = None) -> None:
    """Maps and reduces. `finish` maps the totals, into a row for each piece."""
    member, blocks = Member(plan), plan.vectors.blocks
    site = _sites(job, member.load_params(job.per_block))
    partial = Totals(job.step, blocks)
    for visit, values in _values(plan, member, job.inputs):
        results = job.step.apply(site(visit.position), *values)
        with when(visit.exists):
            _write(plan, job, visit, results)
            partial.add(results[len(job.outputs) :])
    if finish is not None:
        totals, at = partial.combined(member), member.piece * plan.teams * blocks + member.block
        with when(member.leads):
            results = finish.step.apply(_sites(finish)(at.to(UINT64)), *totals)
            for output, result in zip(finish.outputs, results, strict=True):
                store(output, at, result.broadcast(blocks), False)


class BlockAxis(NamedTuple):
    """A `Grid`'s axis, with divisors."""

    length: Divisor
    block: Divisor
    block_stride: Any
    index_stride: Any


def spread(plan: Plan, axes: tuple[BlockAxis, ...], straddles: bool, job: Job) -> None:
    """Maps short blocks. The plan takes the array as one, and each window looks up its params.

    If a window `straddles` blocks, each of its lanes does.
    """
    site = _sites(job)

    def read(visit: Visit) -> tuple[Lanes, list[Any], list[Buffer]]:
        lanes = iota(visit.width, visit.at.dtype)
        block = position = constant(0, lanes.dtype)
        places = unravel(visit.at + lanes if straddles else visit.at, [a.length for a in axes])
        for axis, place in zip(axes, places, strict=True):
            block += axis.block.divide(place)[0] * axis.block_stride
            position += place * axis.index_stride
        if not straddles:
            position += lanes * axes[-1].index_stride
        params = [
            p and [prefetched(p, block[i]) for i in range(block.width)] for p in job.per_block
        ]
        return position.bits.to(UINT64), params, _prefetch(plan, job.inputs, visit)

    for visit, (position, params, inputs) in Member(plan).visits(read):
        params = [p and _joined([load(lane, 0) for lane in p]) for p in params]
        values = [load(registers, 0, visit.width) for registers in inputs]
        results = job.step.apply(site(position, block=like(job.per_block, params)), *values)
        with when(visit.exists):
            _write(plan, job, visit, results)


def _joined(lanes: list[Lanes]) -> Lanes:
    half = len(lanes) // 2
    return concatenate(_joined(lanes[:half]), _joined(lanes[half:])) if half else lanes[0]


@thrifty
def dynamic(plan: Plan, statistic: Step, choose: Job, job: Job) -> None:
    """`Device.run_dynamic` for blocks of one piece, which wait in shared memory for their scale."""
    member, blocks, site = Member(plan, whole=True), plan.vectors.blocks, _sites(job)
    (source,) = job.inputs
    first_slot = exchange_bytes(statistic, blocks) // source.dtype.itemsize
    held = shared_memory(source.dtype).view(source.dtype, first_slot)

    def slot(number: Lanes) -> Lanes:
        return (number * THREADS + thread_index()) * plan.vectors.width

    partial = Totals(statistic, blocks)
    for visit, (registers,) in member.visits(functools.partial(_prefetch, plan, job.inputs)):
        with when(visit.exists):
            if visit.number is not None:
                move(registers, 0, held, slot(visit.number), visit.width, True)
            partial.add(statistic.apply(Site(visit.position), load(registers, 0, visit.width)))

    chosen = iter(
        choose.step.apply(_sites(choose)(member.block.to(UINT64)), *partial.combined(member))
    )
    params = like(job.per_block, (a and next(chosen).to(a.dtype) for a in job.per_block))
    with when(member.leads):
        for array, param in zip(job.per_block, params, strict=True):
            if array is not None and param is not None:
                store(array, member.block, param.broadcast(blocks), False)

    for visit, _ in member.visits(lambda visit: None, depth=1):
        # The few elements at the ragged ends of a run are not held, but read again.
        buffer, at = (source, visit.at) if visit.number is None else (held, slot(visit.number))
        x = Variable(constant([0] * visit.width, COMPUTE_DTYPE[source.dtype]))
        with when(visit.exists):
            x.set(load(buffer, at, visit.width))
        results = job.step.apply(site(visit.position, block=params), x.get())
        with when(visit.exists):
            _write(plan, job, visit, results)


def tally(plan: Plan, job: Job, counts: Buffer) -> None:
    """Adds straight into `counts`, which start at zero. Integer sums are the same in any order."""
    member = Member(plan)
    for lane, bin, weight in _entries(plan, job, member):
        block = member.block.to(INT64) + (lane if plan.vectors.across else 0)
        atomic("add", counts, block * _bins(job) + bin.to(INT64), weight)


def tally_in_shared(plan: Plan, job: Job, counts: Buffer) -> None:
    """Like `tally` where a batch has one block, which it counts in shared memory first."""
    member, bins = Member(plan), _bins(job)
    # Shared memory has no 64-bit addition of its own, and carries are rare.
    lows = shared_memory(UINT32)
    highs = lows.view(UINT32, bins)
    for word in loop(thread_index(), 2 * bins, THREADS):
        store(lows, word, constant(0, UINT32))
    barrier()
    for _, bin, weight in _entries(plan, job, member):
        low = weight.to(UINT32)
        carry = atomic("add", lows, bin, low) + low < low
        high = (weight >> 32).to(UINT32) + carry.to(UINT32)
        with when(high != 0):
            atomic("add", highs, bin, high)
    barrier()
    for bin in loop(thread_index(), bins, THREADS):
        count = load(highs, bin).to(INT64) << 32 | load(lows, bin).to(INT64)
        with when(count != 0):
            atomic("add", counts, member.block.to(INT64) * bins + bin.to(INT64), count)


def _bins(job: Job) -> int:
    assert isinstance(job.step, Tally)
    return job.step.bins


def _entries(plan: Plan, job: Job, member: Member) -> Iterator[tuple[int, Lanes, Lanes]]:
    """Loops over the lane, the bin and the weight of all that the thread has to count."""
    site = _sites(job, member.load_params(job.per_block))
    for visit, values in _values(plan, member, job.inputs):
        pairs, width = job.step.apply(site(visit.position), *values), visit.width
        with when(visit.exists):
            for (bin, weight), lane in itertools.product(pairs, range(width)):
                yield lane, bin.broadcast(width)[lane], weight.broadcast(width)[lane]


def _sites(job: Job, block: Sequence[Lanes | None] = ()) -> Callable[..., Site]:
    """Loads the job's uniform values now, for the sites that follow."""
    uniform = like(job.uniform, (load(p, 0) if isinstance(p, Buffer) else p for p in job.uniform))
    fields = like(job.per_block, block) if block else ()
    return functools.partial(Site, block=fields, uniform=uniform, operands=job.operands)


def _prefetch(plan: Plan, inputs: Sequence[Buffer], visit: Visit) -> list[Buffer]:
    pairs = zip(inputs, plan.vectors.wide, strict=False)
    return [prefetched(buffer, visit.at, visit.width, wide) for buffer, wide in pairs]


def _values(
    plan: Plan, member: Member, inputs: Sequence[Buffer]
) -> Iterator[tuple[Visit, list[Lanes]]]:
    for visit, fetched in member.visits(functools.partial(_prefetch, plan, inputs)):
        yield visit, [load(registers, 0, visit.width) for registers in fetched]


def _write(plan: Plan, job: Job, visit: Visit, results: Sequence[Lanes]) -> None:
    outputs = zip(job.outputs, results, plan.vectors.wide[len(job.inputs) :], strict=False)
    for buffer, result, wide in outputs:
        store(buffer, visit.at, result.broadcast(visit.width), wide)
