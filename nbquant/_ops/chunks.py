"""Applies qparams to a Dask array. The result is that of the same call on the whole array."""

import functools
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from nbquant._base.blocks import Shape, grid_of
from nbquant._base.typing import Integer
from nbquant._interop.arrays import lazy_version
from nbquant._values.qparams import QParams, qparams_from, scaling_of
from nbquant._values.scaling import Chunk
from nbquant.cpu._device import HOST


def map_chunks(
    function: Callable[..., Any], name: str, x: Any, qp: QParams, out: Any, **options: Any
) -> Any:
    """Calls `function(chunk, its qparams, **options)` lazily."""
    lazy, scaling = lazy_version(x), scaling_of(qp)
    lazy.check_call(name, x, out)
    scaling.check_fits(grid_of(x.shape, scaling.granularity))
    on_chunk = functools.partial(_on_chunk, function, options, x.shape)
    return lazy.map_chunks(on_chunk, x, scaling.granularity, qp)


def fixed_seed(seed: Integer | None, qp: QParams) -> Integer | None:
    """A lazy array must have the same values each time that it is computed.

    The seed is part of the graph's keys, so none is drawn unless it will be used.
    """
    is_needed = scaling_of(qp).rule.rounding == "stochastic"
    return secrets.randbits(64) if is_needed and seed is None else seed


def _on_chunk(
    function: Callable[..., Any],
    options: dict[str, Any],
    whole: Shape,
    chunk: Any,
    qp: QParams,
    place: Sequence[tuple[int, int]],
) -> Any:
    part = scaling_of(qp).moved(HOST).sliced(tuple(slice(*ends) for ends in place), whole)
    if part.rule.is_random:
        origin = sum(start * math.prod(whole[i + 1 :]) for i, (start, _) in enumerate(place))
        part = part.moved(HOST, Chunk(whole, origin))
    return function(chunk, qparams_from(part), **options)
