"""What the package imports is what `pyproject.toml` declares."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

#: The extras that the innermost part may use besides the core. Each must be enough by itself.
EXTRAS = {
    "cuda": ["cuda12", "cuda13"],
    "torch": ["torch"],
    "jax": ["jax"],
    "dask": ["dask"],
    "checkpoint": ["hub"],
    "_gguf": ["gguf"],
    "_running": ["calibration"],
    "_comparing": ["calibration"],
    "plot": ["plot"],
    "kl_plot": ["plot"],
}


def distribution(module):
    top, *rest = module.split(".")
    if top == "cuda":  # A namespace, with a distribution for each name in it.
        return f"cuda_{rest[0]}"
    return "numba_cuda" if [top, *rest[:1]] == ["numba", "cuda"] else top


def modules_named(node):
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names, level=0):
            return [f"{module}.{alias.name}" for alias in names]
        case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(module)]):
            return [module]
    return []


def nodes_that_run(node):
    match node:
        case ast.If(ast.Name("TYPE_CHECKING"), orelse=children):
            pass
        case _:
            children = ast.iter_child_nodes(node)
    return [node, *(each for child in children for each in nodes_that_run(child))]


def imported_by(source):
    modules = [name for node in nodes_that_run(ast.parse(source)) for name in modules_named(node)]
    return set(map(distribution, modules)) - sys.stdlib_module_names - {"nbquant"}


def declared(extra):
    requirements = PROJECT["dependencies"] + PROJECT["optional-dependencies"].get(extra, [])
    names = {re.match(r"[\w-]+", requirement)[0].replace("-", "_") for requirement in requirements}
    return names.union(*map(declared, re.findall(r"nbquant\[(\w+)\]", " ".join(requirements))))


def test_every_import_is_declared():
    undeclared = {}
    for path in (ROOT / "nbquant").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for extra in next((EXTRAS[part] for part in reversed(parts) if part in EXTRAS), [None]):
            if missing := imported_by(path.read_bytes()) - declared(extra):
                undeclared[".".join(parts), extra] = missing
    assert undeclared == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os, scipy.linalg", "scipy"),
        ("def f():\n from cuda import bindings", "cuda_bindings"),
        ("if TYPE_CHECKING:\n import scipy\nelse:\n import cupy", "cupy"),
        ("from numba import cuda", "numba_cuda"),
        ("importlib.import_module('cupy')", "cupy"),
    ],
)
def test_each_way_to_import_is_seen(source, expected):
    assert imported_by(source) == {expected}
