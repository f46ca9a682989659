"""Keeps `torch.compile` out of the public functions."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

# Unlike a `ParamSpec`, this keeps the defaults of the function's own type variables.
_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """Compiled code breaks its graph, and calls `function` as it is.

    Dynamo would otherwise trace it, and put its own imitation of NumPy in the place of NumPy.
    """
    shielded = None

    def call(*arguments: Any, **options: Any) -> Any:
        nonlocal shielded
        # Dynamo may skip this frame and trace the next, so asking whether it compiles is no use.
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **options)
        if shielded is None:
            shielded = sys.modules["torch"].compiler.disable(function)
        return shielded(*arguments, **options)

    # Dynamo limits how often it compiles one code object, and profilers go by its name.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(_Function, functools.wraps(function)(call))
