"""What a module's methods show that a trace of its `forward` does not.

Each answer errs toward folding less.
"""

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType

from torch import nn

_TESTS_OF_TYPE = ("isinstance", "is_tensor")


def hides_branches(module: nn.Module) -> bool:
    """Whether `forward` asks what fx's stand-in for an argument answers wrongly, without a word."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    for before, this in itertools.pairwise(_instructions(code) if code else ()):
        is_flag_test = this.opname == "IS_OP" and isinstance(before.argval, bool)
        if is_flag_test or _names(this, *_TESTS_OF_TYPE):
            return True
    return False


def only_calls(parent: nn.Module, child: str) -> bool:
    """Whether no method indexes the child, iterates over it, or reads its attributes."""
    uses = (
        each for code in _methods(parent) for each in _instructions(code) if _names(each, child)
    )
    # Python 3.12 made the first of these a form of LOAD_ATTR.
    return all(use.opname == "LOAD_METHOD" or "NULL|self" in use.argrepr for use in uses)


def methods_that_use(parent: nn.Module, child: str) -> int:
    return sum(
        any(_names(each, child) for each in _instructions(code)) for code in _methods(parent)
    )


def _names(instruction: dis.Instruction, *names: str) -> bool:
    return instruction.opcode in dis.hasname and instruction.argval in names


def _methods(module: nn.Module) -> Iterator[CodeType]:
    """Those that are not torch's own, and can run once the module is made."""
    for kind in type(module).__mro__:
        for name, value in () if kind.__module__.startswith("torch.nn.") else vars(kind).items():
            function = value.fget if isinstance(value, property) else value
            if inspect.isfunction(function) and name != "__init__":
                yield getattr(inspect.unwrap(function), "__code__", function.__code__)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
