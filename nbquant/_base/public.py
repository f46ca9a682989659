"""Gives public names the paths that users know, which `help` shows and pickles store."""

import sys
import typing
from types import FunctionType
from typing import Any


def publish(package: str) -> None:
    """Makes `package` the home of each class and function in its `__all__`.

    `inspect.getsource` then finds functions and methods, but no longer a whole class.
    """
    exports = vars(sys.modules[package])
    for name in exports["__all__"]:
        value = exports[name]
        if isinstance(value, type | FunctionType) and value.__module__.startswith(f"{package}._"):
            if isinstance(value, type):
                _resolve_annotations(value)
            value.__module__ = package


def pickle_as(package: str, name: str, function: Any) -> None:
    """Has pickles call `function` by this name, under which `package` must keep it."""
    function.__module__, function.__qualname__ = package, name


def _resolve_annotations(kind: type) -> None:
    """Those written as text are looked up in the class's module, so do it before that changes."""
    own = kind.__annotations__
    if any(isinstance(hint, str | typing.ForwardRef) for hint in own.values()):
        hints = typing.get_type_hints(kind)
        kind.__annotations__ = {name: hints[name] for name in own}
