"""A CUDA graph that the caller captures, and the memory that must last as long as it does."""

import ctypes
import weakref
from typing import Any


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_lock = _python_function("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_free_lock = _python_function("PyThread_free_lock", None, ctypes.c_void_p)
#: The address of the function that the driver is to call on a graph's `lock` when it destroys the
#: graph. It does so on a thread of its own, maybe after Python has ended, so this needs no GIL.
RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value


class Graph:
    """A graph has only the addresses of what it touches, and a caller cannot keep what is ours."""

    def __init__(self) -> None:
        self.lock = _new_lock()
        _acquire(self.lock, 0)
        weakref.finalize(self, _free_lock, self.lock).atexit = False
        self._is_destroyed = False
        self._kept: dict[int, Any] = {}

    def keep(self, owner: Any) -> None:
        self._kept[id(owner)] = owner

    def is_alive(self) -> bool:
        """Whether it may yet be replayed. If not, this lets go of what was kept."""
        if not self._is_destroyed and _acquire(self.lock, 0):
            self._is_destroyed = True
            self._kept.clear()
        return not self._is_destroyed
