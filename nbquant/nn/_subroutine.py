"""Loops that are compiled apart from the kernel that calls them."""

from collections.abc import Callable

from numba import njit

from nbquant._lanes import current_emitter, traced
from nbquant.cpu._compiler import _OPTIONS


def subroutine(function: Callable[..., None]) -> Callable[..., None]:
    """Like `helper`, for a function that calls `never_inline`."""
    return njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=False, **_OPTIONS)(
        function
    )


@traced
def never_inline() -> None:
    """Gives the calling function the registers to itself.

    Inlined, other loops' constants stay in registers throughout and push a tile's sums to memory.
    """
    attributes = current_emitter().builder.function.attributes
    attributes.add("noinline")
    # These loops are vectors already. Unrolling them only lengthens the first call.
    attributes.add("optsize")
