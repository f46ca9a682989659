"""Bytes per second on 1 GiB of float32, as a share of a device-to-device copy's."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.cuda.operations import ALL, data, waited_for
from benchmarks.harness import Case, Contest


def cases(place: str = "cuda", sizes: tuple[int, ...] = (1 << 28,)) -> Iterator[Case]:
    for size in sizes:
        for name in ALL:
            yield Case(name, 0.85, partial(_against_copy, name, size, place))


def _against_copy(name: str, size: int, place: str) -> Contest:
    x = data(size, place)
    operation, destination = ALL[name](x), torch.empty_like(x)
    results = operation.ours()
    results = results if isinstance(results, tuple) else (results,)
    read, written = (
        sum(item.nbytes for item in items if isinstance(item, torch.Tensor))
        for items in (operation.arguments, results)
    )
    share = (operation.passes * read + written) / (2 * x.nbytes)
    copy = waited_for(partial(destination.copy_, x), place)
    return Contest(waited_for(operation.ours, place), {"copy": copy}, {"copy": share})
