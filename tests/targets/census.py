"""Prints each kernel, and each class that is compiled into one, that no row of the table reaches.

It replaces the compiler, so it needs a process of its own.
"""

import ast
import dataclasses
import importlib
import inspect
import types
from pathlib import Path

import nbquant
from nbquant._lanes import Static
from nbquant.cpu import _compiler, _launch
from tests.targets.table import rows

PACKAGE = Path(nbquant.__file__).parent


def defined():
    """The functions that are given to `bind`, and the `static` classes that have no subclass."""
    for path in sorted(set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("cuda/*"))):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "bind":
                yield getattr(importlib.import_module(name), node.args[0].id)
            elif isinstance(node, ast.ClassDef) and "static" in map(
                ast.unparse, node.decorator_list
            ):
                yield getattr(importlib.import_module(name), node.name)


def parts(kind, within=()):
    if isinstance(kind, Static) and kind not in within:
        yield from inspect.getmro(type(kind))
        fields = [getattr(kind, field.name) for field in dataclasses.fields(kind)]
        helpers = (getattr(kind, name, None) for name in ("statistic", "guess", "sketch", "levels"))
        kind, within = (*fields, *helpers), (*within, kind)
    for item in kind if isinstance(kind, tuple) else ():
        yield from parts(item, within)


def reached():
    found = set()

    def note(kernel, kinds):
        found.update([kernel, *parts(kinds)])
        return types.SimpleNamespace(address=0)

    _compiler._compile = note
    _launch._runner = lambda parallel: lambda *job: 0
    for row in rows().values():
        next(row())
    return found


if __name__ == "__main__":
    for missed in set(defined()) - reached():
        print(missed.__module__, missed.__qualname__)
