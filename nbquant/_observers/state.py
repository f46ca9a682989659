"""What an observer remembers, and the checks on a state that comes from outside."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nbquant._backend.device import Device
from nbquant._backend.job import Array
from nbquant._base.blocks import Shape
from nbquant._base.dtypes import FLOAT64, INT64
from nbquant._interop.arrays import take
from nbquant._values.scheme import Scheme


class State(NamedTuple):
    """Arrays in C order and the shape of the scale.

    An update replaces them. Only while a graph has their addresses are they changed in place.
    """

    min: Array
    max: Array
    #: How many NaNs and infinities were skipped.
    nonfinite: Array
    #: A histogram's counts, in `HISTOGRAM_UNIT`s, along one more axis.
    histogram: Array | None = None


def check_same_blocks(name: str, before: Shape, shape: Shape) -> None:
    if shape != before:
        raise ValueError(f"{name} must give scales of shape {before} as before, not {shape}")


def cloned(device: Device, state: State) -> State:
    return State(*(a if a is None else device.clone(a) for a in state))


def overwritten(device: Device, old: State, new: State, home: Device) -> State:
    """The arrays of `old`, with the values of `new`, which lives on `home`."""
    if new.min.shape != old.min.shape or not np.can_cast(new.min.dtype, old.min.dtype):
        raise ValueError(
            f"the observer's ranges must stay {old.min.dtype} of shape {old.min.shape} while a "
            f"CUDA graph uses them, not become {new.min.dtype} of shape {new.min.shape}"
        )
    for to, values in zip(old, new, strict=True):
        if to is not None and values is not None:
            arrived = device.upload(values.astype(to.dtype)) if home.is_host else values
            device.overwrite(to, arrived)
    return State(*old)


def checked_state(
    given: Mapping[str, Any], scheme: Scheme, empty_state: Callable[[Shape], State]
) -> State:
    """A copy of a `state_dict` on the host, if it has the form of the observer's `empty_state`."""
    arrays = {}
    for key, value in given.items():
        device, array = take(f"state[{key!r}]", value)
        arrays[key] = device.download(array)
    shape = arrays["min"].shape if "min" in arrays else ()
    template = {k: v for k, v in empty_state(())._asdict().items() if v is not None}
    if arrays.keys() != template.keys():
        raise ValueError(f"state must have the keys {list(template)}, not {list(arrays)}")
    if scheme.block is None and len(shape) != (scheme.axis is not None):
        raise ValueError(f"state has ranges of shape {shape}, which do not fit axis={scheme.axis}")
    wide = FLOAT64 in (arrays["min"].dtype, arrays["max"].dtype)
    # A claimed size, such as a histogram's, takes no memory until the arrays are seen to have it.
    template = {k: np.broadcast_to(like, (*shape, *like.shape)) for k, like in template.items()}
    state = State(**{k: _converted(k, arrays[k], like, wide) for k, like in template.items()})
    ordered = np.isfinite(state.min) & np.isfinite(state.max) & (state.min <= state.max)
    if not (ordered | (np.isposinf(state.min) & np.isneginf(state.max))).all():
        raise ValueError("state must hold finite ranges with min <= max, or (inf, -inf)")
    return state


def _converted(key: str, array: np.ndarray, like: np.ndarray, wide: bool) -> np.ndarray:
    if array.shape != like.shape or not np.can_cast(array.dtype, like.dtype, "same_kind"):
        raise ValueError(
            f"state[{key!r}] must be {like.dtype} of shape {like.shape}, "
            f"not {array.dtype} of shape {array.shape}"
        )
    is_count = like.dtype == INT64
    if is_count and (array < 0).any():
        raise ValueError(f"state[{key!r}] must hold counts, not negative numbers")
    return array.astype(FLOAT64 if wide and not is_count else like.dtype, order="C")
