"""What a module's methods show that a trace of its `forward` does not.

Each answer errs toward folding less.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

_TESTS_OF_TYPE = ("isinstance", "is_tensor")


def hides_branches(module: nn.Module) -> bool:
    """Whether `forward` asks what fx's stand-in for an argument answers wrongly, without a word."""
    for code in _reached_from(module, "forward"):
        steps = list(_instructions(code))
        for earlier, before, this in zip(steps, steps[1:], steps[2:], strict=False):
            # What is compared with None or a flag. An attribute is as it will be in a real call.
            tested = before if this.opname.endswith("_NONE") else None
            if this.opname == "IS_OP" and isinstance(before.argval, bool | None):
                tested = earlier
            if tested is not None and tested.opname != "LOAD_ATTR":
                return True
        if any(_names(step, *_TESTS_OF_TYPE) for step in steps):
            return True
    return False


def only_calls(parent: nn.Module, name: str, *entries: str) -> bool:
    """Whether nothing of that name is indexed, iterated over, or asked for an attribute.

    That is in the methods that `entries` lead to, or without any, in all.
    """
    methods = _reached_from(parent, *entries) if entries else [c for _, c in _methods(parent)]
    uses = (step for code in methods for step in _instructions(code) if _names(step, name))
    # Python 3.12 made the first of these a form of LOAD_ATTR.
    return all(use.opname == "LOAD_METHOD" or "NULL|self" in use.argrepr for use in uses)


def methods_that_use(parent: nn.Module, name: str) -> int:
    uses = ([_names(step, name) for step in _instructions(code)] for _, code in _methods(parent))
    return sum(map(any, uses))


def _names(step: dis.Instruction, *names: str) -> bool:
    return step.opcode in dis.hasname and step.argval in names


def _reached_from(module: nn.Module, *entries: str) -> list[CodeType]:
    methods = list(_methods(module))
    reached = [code for name, code in methods if name in entries]
    for caller in reached:
        named = {step.argval for step in _instructions(caller) if step.opcode in dis.hasname}
        reached += [code for name, code in methods if name in named and code not in reached]
    return reached


def _methods(module: nn.Module) -> Iterator[tuple[str, CodeType]]:
    """Those that are not torch's own, and can run once the module is made."""
    for kind in type(module).__mro__:
        for name, value in () if kind.__module__.startswith("torch.nn.") else vars(kind).items():
            function = value.fget if isinstance(value, property) else value
            if inspect.isfunction(function) and name != "__init__":
                yield name, getattr(inspect.unwrap(function), "__code__", function.__code__)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
