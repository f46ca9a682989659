"""The kernels that run any `Step`. Each reads its inputs once and writes its outputs once."""

from collections.abc import Iterator, Sequence
from typing import Any

from nbquant._arithmetic.step import Site, Step, Tally
from nbquant._device import Job
from nbquant._dtypes import INT64, UINT32, UINT64, unsigned
from nbquant._lanes import Buffer, Lanes, constant
from nbquant.cuda._control import each_cta, loop, when
from nbquant.cuda._plan import Plan, Vectors
from nbquant.cuda._target import THREADS, atomic, barrier, load, shared_memory, store, thread_index
from nbquant.cuda._team import Member, Totals, Visit, exchange_bytes


def sweep(vectors: Vectors, plan: Plan, job: Job, totals: tuple[Buffer, ...]) -> None:
    """Maps and reduces. `totals` have a row for each piece, and a column for each block."""
    uniform = _load_uniform(job)
    for batch in each_cta(plan.all_batches):
        member = Member(vectors, plan, batch)
        params = (*member.load_params(job.per_block), *uniform)
        partial = Totals(job.step, vectors.blocks)
        for visit in member.visits():
            results = job.step.apply(Site(params, visit.position), *_read(vectors, job, visit))
            _write(vectors, job, visit, results)
            partial.add(results[len(job.outputs) :])
        combined = partial.combined(member)
        at = member.piece * plan.teams * vectors.blocks + member.block
        with when(member.leads):
            for total, value in zip(totals, combined, strict=True):
                store(total, at, value)


def dynamic(vectors: Vectors, plan: Plan, statistic: Step, choose: Step, job: Job) -> None:
    """`Device.run_dynamic` for blocks of one piece, which wait in shared memory for their scale."""
    uniform = _load_uniform(job)
    (source,), width = job.inputs, vectors.width
    first_slot = exchange_bytes(statistic, vectors.blocks) // source.dtype.itemsize
    held = shared_memory(source.dtype).view(source.dtype, first_slot)
    bits = unsigned(source.dtype)

    def slot(visit: Visit) -> Lanes:
        return (visit.turn * THREADS + thread_index()) * width

    def is_held(visit: Visit) -> bool:
        """The few elements at the ragged ends of a run are read again instead."""
        return visit.width == width

    for batch in each_cta(plan.batches.value):
        member = Member(vectors, plan, batch, whole=True)
        partial = Totals(statistic, vectors.blocks)
        for visit in member.visits():
            if is_held(visit):
                raw = load(source.view(bits), visit.at, width, vectors.wide[0])
                store(held.view(bits), slot(visit), raw)
            x = load(held, slot(visit), width) if is_held(visit) else load(source, visit.at)
            partial.add(statistic.apply(Site((), visit.position), x))

        site = Site(uniform[:1], member.block.view(UINT64))
        chosen = iter(choose.apply(site, *partial.combined(member)))
        params = tuple(None if a is None else next(chosen).to(a.dtype) for a in job.per_block)
        with when(member.leads):
            for array, param in zip(job.per_block, params, strict=True):
                if array is not None and param is not None:
                    store(array, member.block, param.broadcast(vectors.blocks), False)

        for visit in member.visits():
            x = load(held, slot(visit), width) if is_held(visit) else load(source, visit.at)
            results = job.step.apply(Site((*params, *uniform), visit.position), x)
            _write(vectors, job, visit, results)


def tally(vectors: Vectors, plan: Plan, job: Job, counts: Buffer) -> None:
    """Adds straight into `counts`, which start at zero. Integer sums are the same in any order."""
    for batch in each_cta(plan.all_batches):
        member = Member(vectors, plan, batch)
        for lane, bin, weight in _entries(vectors, job, member):
            block = member.block + (lane if vectors.across else 0)
            atomic("add", counts, block * _bins(job) + bin.to(INT64), weight)


def tally_in_shared(vectors: Vectors, plan: Plan, job: Job, counts: Buffer) -> None:
    """Like `tally` where a batch has one block, which it counts in shared memory first."""
    own, words, bins = shared_memory(INT64), shared_memory(UINT32), _bins(job)
    for batch in each_cta(plan.all_batches):
        member = Member(vectors, plan, batch)
        for bin in loop(thread_index(), bins, THREADS):
            store(own, bin, constant(0, INT64))
        barrier()
        for _, bin, weight in _entries(vectors, job, member):
            # Shared memory has no 64-bit addition of its own, and carries are rare.
            low = weight.to(UINT32)
            carry = atomic("add", words, 2 * bin, low) + low < low
            high = (weight >> 32).to(UINT32) + carry.to(UINT32)
            with when(high != 0):
                atomic("add", words, 2 * bin + 1, high)
        barrier()
        for bin in loop(thread_index(), bins, THREADS):
            count = load(own, bin)
            with when(count != 0):
                atomic("add", counts, member.block * bins + bin.to(INT64), count)


def _bins(job: Job) -> int:
    assert isinstance(job.step, Tally)
    return job.step.bins


def _entries(vectors: Vectors, job: Job, member: Member) -> Iterator[tuple[int, Lanes, Lanes]]:
    """Loops over the lane, the bin and the weight of all that the thread has to count."""
    params = (*member.load_params(job.per_block), *_load_uniform(job))
    for visit in member.visits():
        pairs = job.step.apply(Site(params, visit.position), *_read(vectors, job, visit))
        for bin, weight in pairs:
            for lane in range(visit.width):
                yield lane, bin.broadcast(visit.width)[lane], weight.broadcast(visit.width)[lane]


def _load_uniform(job: Job) -> tuple[Any, ...]:
    return tuple(load(param, 0) if isinstance(param, Buffer) else param for param in job.uniform)


def _read(vectors: Vectors, job: Job, visit: Visit) -> list[Lanes]:
    inputs = zip(job.inputs, vectors.wide, strict=False)
    return [load(buffer, visit.at, visit.width, wide) for buffer, wide in inputs]


def _write(vectors: Vectors, job: Job, visit: Visit, results: Sequence[Lanes]) -> None:
    outputs = zip(job.outputs, results, vectors.wide[len(job.inputs) :], strict=False)
    for buffer, result, wide in outputs:
        store(buffer, visit.at, result.broadcast(visit.width), wide)
