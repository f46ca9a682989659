"""Keeps `torch.compile` out of the public functions."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

# Unlike a `ParamSpec`, this keeps the defaults of the function's own type variables.
_Function = TypeVar("_Function", bound=Callable[..., Any])


#: Dynamo's two answers to whether it is at work, once it has been imported.
_PROBES: list[Callable[[], Any]] = []


def is_compiled() -> bool:
    """Whether Dynamo traces this frame, or may trace the next."""
    if not _PROBES:
        if "torch._dynamo" not in sys.modules:
            return False
        torch = sys.modules["torch"]
        if torch.compiler.is_dynamo_compiling():
            return True
        frames = torch._C._dynamo.eval_frame  # noqa: SLF001
        _PROBES[:] = torch.compiler.is_dynamo_compiling, frames.get_eval_frame_callback
    return _PROBES[0]() or _PROBES[1]() is not None


def eager(function: _Function) -> _Function:
    """Compiled code breaks its graph, and calls `function` as it is.

    Dynamo would otherwise trace it, and put its own imitation of NumPy in the place of NumPy.
    """
    shielded = None

    def call(*arguments: Any, **options: Any) -> Any:
        nonlocal shielded
        if not is_compiled():
            return function(*arguments, **options) if options else function(*arguments)
        if shielded is None:
            shielded = sys.modules["torch"].compiler.disable(function)
        return shielded(*arguments, **options)

    # Dynamo limits how often it compiles one code object, and profilers go by its name.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(_Function, functools.wraps(function)(call))
