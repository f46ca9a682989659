"""Lets `nq.nn` or `nq.compat.onnx` work without an import of its own, at no cost until then."""

import importlib
from collections.abc import Callable
from types import ModuleType


def on_demand(package: str, *names: str) -> Callable[[str], ModuleType]:
    """A module-level `__getattr__` that imports these submodules of `package`."""

    def import_submodule(name: str) -> ModuleType:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return import_submodule
