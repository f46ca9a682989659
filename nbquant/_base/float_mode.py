"""Undoes the flushing of subnormals to zero that XLA and `torch.set_flush_denormal` turn on."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import Any

_C_LIBRARY = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)


def _environment() -> Any:
    """The calling thread's `fenv_t`, in a buffer larger than any platform's."""
    environment = (ctypes.c_uint64 * 32)()
    _C_LIBRARY.fegetenv(environment)
    return environment


# Linux spells `FE_DFL_ENV` as the address -1. Elsewhere the importing thread's mode must do.
_ORDINARY = ctypes.c_void_p(-1) if sys.platform == "linux" else _environment()


@contextlib.contextmanager
def with_subnormals() -> Iterator[None]:
    environment = _environment()
    _C_LIBRARY.fesetenv(_ORDINARY)
    try:
        yield
    finally:
        _C_LIBRARY.fesetenv(environment)
