"""Checks that a peer's result is ours. A result is an array, a tensor, or a sequence of them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.data import as_numpy
from benchmarks.harness import Check, MismatchError


def same(ours: Any, theirs: Any) -> None:
    """The same dtypes, shapes and values. -0 equals 0, and NaN equals nothing."""
    _compare(ours, theirs, 0, 0, 0)


def close(*, noise: ArrayLike = 0, step: ArrayLike = 0, share: float = 0) -> Check:
    """Any value may be off by `noise`, and a `share` of them by a `step` more."""
    return partial(_compare, noise=noise, step=step, share=share)


def but_for_ties(step: ArrayLike = 1) -> Check:
    """For a peer that multiplies by the scale's reciprocal, where we divide.

    That moves a quotient by up to an ulp or two, 2**-16 of a step for 8-bit codes. So about that
    share of the values, at most, cross a tie and get the next code.
    """
    return close(step=step, share=2**-16)


def each(*checks: Check) -> Check:
    """One check for each part of a result."""

    def check_parts(ours: Any, theirs: Any) -> None:
        for check, *pair in zip(checks, ours, theirs, strict=True):
            check(*pair)

    return check_parts


def _arrays(result: Any) -> Iterator[np.ndarray]:
    if isinstance(result, tuple | list):
        for part in result:
            yield from _arrays(part)
    else:
        yield (as_numpy(result) if hasattr(result, "detach") else np.asarray(result)).squeeze()


def _compare(ours: Any, theirs: Any, noise: ArrayLike, step: ArrayLike, share: float) -> None:
    results = [list(_arrays(result)) for result in (ours, theirs)]
    our_types, their_types = ([f"{a.dtype}{list(a.shape)}" for a in arrays] for arrays in results)
    if our_types != their_types or not our_types:
        raise MismatchError(f"gives {their_types}, not {our_types}")
    for a, b in zip(*results, strict=True):
        error = np.abs(a.astype(np.float64) - b.astype(np.float64))
        differing = np.count_nonzero(~(error <= noise))
        if differing > share * error.size or not np.all(error <= np.add(noise, step)):
            raise MismatchError(
                f"{differing:,} of {error.size:,} values differ, by up to {error.max():.3g}"
            )
