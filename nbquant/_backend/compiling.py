"""Keeps a compile safe from the rest of the process: its threads, signals, forks and float mode."""

import contextlib
import ctypes
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nbquant._base.float_mode import with_subnormals
from nbquant._lanes.numba_internals import global_compiler_lock

#: Those whose handlers raise as a rule: Ctrl-C, a request to stop, and a timeout.
_INTERRUPTS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]
#: More than any platform's `struct sigaction`.
_SIGACTION_BYTES = 512


def compile_once(build: Callable[..., Any]) -> Callable[..., Any]:
    """Like `functools.cache`, but `build` runs `undisturbed`, and once for threads that race."""
    return functools.cache(undisturbed()(functools.cache(build)))


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For a step that loads or runs a compiler. It can be nested, and is also a decorator.

    Numba loads its registries, its runtime and its threads on first need, anywhere in a compile.
    An exception that cut one short would break every later compile, the host's too. So an
    interrupt waits until the step is done. Subnormal constants reach the code in any float mode.
    """
    with global_compiler_lock, _interrupts_deferred(), with_subnormals():
        yield


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    # Python runs handlers on the main thread only.
    is_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {
        number: handler
        for number in _INTERRUPTS
        if is_main and callable(handler := signal.getsignal(number))
    }
    # Stacks unwind whatever is raised: all handlers are put back, then each pending one is called.
    with contextlib.ExitStack() as pending, contextlib.ExitStack() as restoring:

        def defer(number: int, frame: Any) -> None:
            pending.callback(handlers[number], number, frame)

        for number, handler in handlers.items():
            restoring.enter_context(_native_handler_kept(number))
            restoring.callback(signal.signal, number, handler)
            signal.signal(number, defer)
        yield


@contextlib.contextmanager
def _native_handler_kept(number: int) -> Iterator[None]:
    """`signal.signal` also removes a handler that C code, such as `faulthandler`, put over it."""
    if os.name != "posix":
        yield
        return
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, action)
    try:
        yield
    finally:
        sigaction(number, action, None)


if hasattr(os, "register_at_fork"):
    # A child that inherits the lock from another thread could never compile.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
