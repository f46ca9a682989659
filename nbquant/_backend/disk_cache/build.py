"""Names the build: the package's code as this process runs it, and the libraries that compile it.

The code comes from the import system, so it is right for a zip file, an install without sources and
a stale `.pyc`. It is what the process runs, or will run on importing a submodule, only while the
files are as they were. So they are noted when this module is imported, which must come before any
module that shapes a kernel.
"""

import contextlib
import dataclasses
import functools
import hashlib
import marshal
import os
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from types import CodeType, FunctionType
from typing import Any

import llvmlite
import ml_dtypes
import numba
import numpy as np

_PACKAGE: Any = sys.modules[__name__.partition(".")[0]]
_LIBRARIES = (llvmlite, ml_dtypes, numba, np)
_COVERED = {module.__name__ for module in (_PACKAGE, *_LIBRARIES)} | {"builtins"}


class UnknownBuildError(Exception):
    """The code that this process runs cannot be read back."""


def digest() -> str:
    """16 hex digits, which do not depend on where the package is installed."""
    code_digest = _code_digest()
    if code_digest is None or not _files_are_as_imported():
        raise UnknownBuildError
    return code_digest


def covers(value: Any) -> bool:
    """Whether the digest includes all the code that a kernel or its operands can bring along.

    It does not for a function or a class from elsewhere, such as a test's own `Step`, nor for a
    closure, whose name does not show what it holds.
    """
    definition = value if isinstance(value, type | FunctionType) else type(value)
    if str(definition.__module__).partition(".")[0] not in _COVERED:
        return False
    if definition is value:
        return getattr(value, "__closure__", None) is None
    if dataclasses.is_dataclass(value):
        return all(covers(getattr(value, field.name)) for field in dataclasses.fields(value))
    return not isinstance(value, tuple) or all(map(covers, value))


@functools.cache
def _code_digest() -> str | None:
    try:
        modules = dict(_modules(_PACKAGE.__spec__))
    except Exception:  # A half-edited file may raise one thing, and an unusual importer another.
        return None
    if __name__ not in modules or None in modules.values():  # Frozen, or compiled to machine code.
        return None
    versions = [sys.version, *(library.__version__ for library in _LIBRARIES)]
    return hashlib.sha256(ascii((versions, sorted(modules.items()))).encode()).hexdigest()[:16]


def _modules(spec: Any) -> Iterator[tuple[str, Any]]:
    """The name and the code of a module and of all that lie below it. None of them is run."""
    yield spec.name, _code(spec)
    folders = spec.submodule_search_locations or []
    for module in pkgutil.iter_modules(folders, f"{spec.name}."):
        yield from _modules(module.module_finder.find_spec(module.name, None))


def _code(spec: Any) -> Any:
    """What importing the module runs, or None if that is not Python."""
    loader = spec.loader
    is_source = isinstance(loader, SourceFileLoader) and not os.path.exists(spec.cached)
    # With no bytecode to read or to keep, `get_code` would compile all modules in every process.
    if is_source and sys.dont_write_bytecode:
        return sys.flags.optimize, hashlib.sha256(loader.get_data(spec.origin)).hexdigest()
    return _comparable(loader.get_code(spec.name))


def _comparable(constant: Any) -> Any:
    """A constant, with a `repr` that is the same in every process and folder."""
    if isinstance(constant, CodeType):
        shell = constant.replace(co_filename="", co_consts=())
        # Later versions of the format also record which objects happen to be shared.
        instructions = marshal.dumps(shell, 2)
        return hashlib.sha256(instructions).hexdigest(), [*map(_comparable, constant.co_consts)]
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _files_are_as_imported() -> bool:
    return bool(_STAMPS_AT_IMPORT) and _stamps(_STAMPS_AT_IMPORT) == _STAMPS_AT_IMPORT


def _stamps(paths: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """What any write to each file changes, even one that is undone. Missing files are left out."""
    stamps: dict[str, tuple[int, ...]] = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            stamps[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


def _code_files() -> Iterator[str]:
    """The files that the package's code can come from."""
    if archive := getattr(_PACKAGE.__loader__, "archive", None):
        yield archive
    for folder, subfolders, names in os.walk(_PACKAGE.__path__[0], followlinks=True):
        subfolders[:] = set(subfolders) - {"__pycache__"}
        for name in names:
            path = os.path.join(folder, name)
            if name.endswith((".py", ".pyc")):
                yield path
            if name.endswith(".py") and _may_stand_in(bytecode := cache_from_source(path), path):
                yield bytecode


def _may_stand_in(bytecode: str, source: str) -> bool:
    """Importing rewrites bytecode from an earlier second, which is no sign of a change."""
    try:
        return int(os.path.getmtime(bytecode)) >= int(os.path.getmtime(source))
    except OSError:
        return False


_STAMPS_AT_IMPORT = _stamps(_code_files())
