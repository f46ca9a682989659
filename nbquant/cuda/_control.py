"""The loops that only a GPU's kernels have."""

from collections.abc import Callable, Iterator

from nbquant._base.dtypes import INT64
from nbquant._lanes import Lanes, constant, minimum
from nbquant._lanes.control import Variable, loop, when
from nbquant.cuda._target import THREADS, cta_count, cta_index, thread_index


def loop_ahead(
    start: Lanes, stop: Lanes, prepare: Callable[[Lanes], Lanes], distance: int
) -> Iterator[tuple[Lanes, Lanes]]:
    """Loops over `i` and `prepare(i)`, which runs `distance` turns early and may be repeated."""
    with when(start < stop):
        queue = [Variable(prepare(minimum(start + turn, stop - 1))) for turn in range(distance)]
        for i in loop(start, stop):
            first, *rest = (slot.get() for slot in queue)
            rest.append(prepare(minimum(i + distance, stop - 1)))
            for slot, value in zip(queue, rest, strict=True):
                slot.set(value)
            yield i, first


def each_thread(count: Lanes) -> Iterator[Lanes]:
    """Shares `range(count)` out among all the threads: a grid-stride loop."""
    threads = constant(THREADS, INT64)
    first = cta_index().to(INT64) * threads + thread_index().to(INT64)
    return loop(first, count, cta_count().to(INT64) * threads)
