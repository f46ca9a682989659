"""Which tensors the patterns of `--ignore` and `--layer` name."""

import re
import warnings
from collections.abc import Callable, Sequence

from nbquant._base.patterns import matches
from nbquant.checkpoint._experts import Stack
from nbquant.checkpoint._modules import Architecture
from nbquant.checkpoint._tensor import Tensor


class Patterns:
    """Matches a tensor by any of its names. An expert's layer also goes by its stack's."""

    def __init__(self, architecture: Architecture, stacks: Sequence[Stack]) -> None:
        self._is_matched = architecture.is_matched
        self._wholes = {layer: stack.whole for stack in stacks for layer in stack.layers}

    def matches(self, tensor: Tensor, pattern: str) -> bool:
        names = {tensor.name, self._wholes.get(tensor, tensor).name}
        return any(self._is_matched(name, pattern) for name in names)


def is_ignored_by(name: str, pattern: str) -> bool:
    """For tensors of no known family. transformers calls GPT-NeoX's head `lm_head`."""
    return matches(name, pattern) or matches(re.sub(r"^embed_out\b", "lm_head", name), pattern)


def idle_patterns(
    tensors: Sequence[Tensor], patterns: Sequence[str], fits: Callable[[Tensor, str], bool]
) -> list[str]:
    """A warning for each pattern that fits no tensor. A tied head is often not in the file."""
    return [
        f"the pattern {pattern!r} matches no tensor"
        for pattern in patterns
        if not (matches("lm_head", pattern) or any(fits(tensor, pattern) for tensor in tensors))
    ]


def warn_of_idle_patterns(tensors: Sequence[Tensor], patterns: Sequence[str]) -> None:
    for message in idle_patterns(tensors, patterns, lambda t, p: is_ignored_by(t.name, p)):
        warnings.warn(message, stacklevel=5)
