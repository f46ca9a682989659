"""The table of kernel families, which is run for each instruction set.

A family is a generator. Up to its `yield` it calls the package, and trusts no result: where the
host lacks the instructions, kernels are compiled but not run. After it, it checks the results.
Its rows come from the package's registries, so a new format, layout or mode joins by itself.
"""

import functools
import importlib
import itertools

_MODULES = ("arithmetic", "bytes", "calibration", "hadamard", "layers", "products", "scalars")
_ROWS = {}


def family(**options):
    """Adds a row for each combination of the options' values."""

    def add(function):
        for values in itertools.product(*options.values()):
            name = "-".join([function.__name__, *map(_label, values)])
            assert name not in _ROWS
            _ROWS[name] = functools.partial(function, **dict(zip(options, values, strict=True)))
        return function

    return add


def _label(value):
    text = str(getattr(value, "name", value))
    return f"codebook{len(value.values)}" if text.startswith("Codebook") else text


def rows():
    for module in _MODULES:
        importlib.import_module(f"tests.targets.{module}")
    return _ROWS
