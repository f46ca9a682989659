"""A mixture's experts come as 3-D stacks or as separate layers. This turns one into the other.

Loaders read compressed experts only as separate layers. transformers stacks those as it loads, and
loses any that are still floats, so next to compressed experts these are stored as stacks.
"""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nbquant.checkpoint._families import Family
from nbquant.checkpoint._tensor import Tensor

_USUAL_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_LAYER = re.compile(r"(.*\.experts)\.[0-9]+\.(\w+)\.weight")


@dataclass(frozen=True, eq=False)
class Stack:
    whole: Tensor
    #: Expert by expert, and within each in the order of the stack's rows.
    layers: list[Tensor]
    #: Whether the source holds the whole, and not the layers.
    is_stored: bool

    @property
    def module(self) -> str:
        return self.whole.name.rpartition(".")[0]


def is_expert(tensor: Tensor) -> bool:
    return bool(_LAYER.fullmatch(tensor.name))


def is_stack(tensor: Tensor) -> bool:
    names = r"experts|moe\.|_linear\.weight$"
    return len(tensor.shape) == 3 and tensor.is_float and bool(re.search(names, tensor.name))


def find_stacks(tensors: Sequence[Tensor], family: Family) -> list[Stack]:
    return [*_stored_stacks(tensors, family), *_stacks_of_layers(tensors, family)]


def replaced(tensors: Sequence[Tensor], stacks: Collection[Stack], *, split: bool) -> list[Tensor]:
    """`tensors` with these stacks as layers if `split`, or else whole."""
    if split:
        layers = {stack.whole: stack.layers for stack in stacks}
        return [layer for tensor in tensors for layer in layers.get(tensor, [tensor])]
    wholes = {layer: stack.whole for stack in stacks for layer in stack.layers}
    return list(dict.fromkeys(wholes.get(tensor, tensor) for tensor in tensors))


def _stored_stacks(tensors: Sequence[Tensor], family: Family) -> list[Stack]:
    roles = family.stacks or _USUAL_STACKS
    blocks: dict[str, dict[str, Tensor]] = {}
    for tensor in filter(is_stack, tensors):
        module, _, name = tensor.name.rpartition(".")
        if module.endswith(".experts") and name in roles and tensor.size:
            blocks.setdefault(module, {})[name] = tensor
    names, reader, stacks = {tensor.name for tensor in tensors}, _LastRead(), []
    for module, wholes in blocks.items():
        # gpt-oss has biases, and interleaves its gate and up.
        if wholes.keys() != roles.keys() or f"{module}.down_proj_bias" in names:
            continue
        is_transposed = _is_transposed(wholes)
        if is_transposed is None:
            continue
        for name, whole in wholes.items():
            layers = _layers_of(whole, roles[name], is_transposed, reader)
            if taken := names.intersection(layer.name for layer in layers):
                raise ValueError(f"the model has both {whole.name} and {min(taken)}")
            stacks.append(Stack(whole, layers, is_stored=True))
    return stacks


def _is_transposed(wholes: Mapping[str, Tensor]) -> bool | None:
    """Only one way round are gate and up twice as wide as down. None if the shapes fit neither."""
    if wholes.keys() != _USUAL_STACKS.keys():
        return False
    experts, rows, columns = wholes["down_proj"].shape
    ways = {(experts, 2 * columns, rows): False, (experts, columns, 2 * rows): True}
    return next((way for shape, way in ways.items() if shape == wholes["gate_up_proj"].shape), None)


class _LastRead:
    """Holds one stack, so that it is read once and not for each of its layers."""

    def __init__(self) -> None:
        self._held: dict[Tensor, np.ndarray] = {}

    def __call__(self, whole: Tensor) -> np.ndarray:
        if whole not in self._held:
            self.forget()
            self._held[whole] = whole.read()
        return self._held[whole]

    def forget(self) -> None:
        self._held.clear()


def _layers_of(
    whole: Tensor, roles: Sequence[str], is_transposed: bool, reader: _LastRead
) -> list[Tensor]:
    experts, rows, columns = whole.shape
    rows, columns = (columns, rows) if is_transposed else (rows, columns)
    module, height = whole.name.rpartition(".")[0], rows // len(roles)

    def read(expert: int, part: int) -> np.ndarray:
        matrix = reader(whole)[expert].T if is_transposed else reader(whole)[expert]
        if (expert + 1, part + 1) == (experts, len(roles)):
            reader.forget()
        return matrix[part * height : (part + 1) * height].copy()

    return [
        Tensor(
            f"{module}.{expert}.{role}.weight",
            whole.dtype,
            (height, columns),
            functools.partial(read, expert, part),
        )
        for expert in range(experts)
        for part, role in enumerate(roles)
    ]


def _stacks_of_layers(tensors: Sequence[Tensor], family: Family) -> list[Stack]:
    stack_of = {role: name for name, roles in family.stacks.items() for role in roles}
    found: dict[tuple[str, str], dict[str, Tensor]] = {}
    for tensor in tensors:
        match = _LAYER.fullmatch(tensor.name)
        if match and match[2] in stack_of and len(tensor.shape) == 2:
            found.setdefault((match[1], stack_of[match[2]]), {})[tensor.name] = tensor
    stacks = []
    for (module, name), by_name in found.items():
        roles = family.stacks[name]
        experts = -(-len(by_name) // len(roles))
        wanted = [f"{module}.{expert}.{role}.weight" for expert in range(experts) for role in roles]
        if missing := [layer for layer in wanted if layer not in by_name]:
            raise ValueError(f"the model's experts are incomplete: it lacks {missing[0]}")
        layers = [by_name[layer] for layer in wanted]
        if odd := [layer for layer in layers if layer.shape != layers[0].shape]:
            raise ValueError(f"{odd[0].name} does not have the shape of {layers[0].name}")
        shape = (experts, len(roles) * layers[0].shape[0], layers[0].shape[1])
        read = functools.partial(_stacked, layers, shape)
        whole = Tensor(f"{module}.{name}", layers[0].dtype, shape, read)
        stacks.append(Stack(whole, layers, is_stored=False))
    return stacks


def _stacked(layers: Sequence[Tensor], shape: tuple[int, ...]) -> np.ndarray:
    whole = np.empty((len(layers), *layers[0].shape), layers[0].dtype)
    for place, layer in zip(whole, layers, strict=True):
        place[...] = layer.read()
    return whole.reshape(shape)
