"""Finds the tensors of a checkpoint that fill each parameter of transformers' model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from nbquant.checkpoint._experts import find_stacks
from nbquant.checkpoint._families import Family, endings
from nbquant.checkpoint._running.errors import CANNOT_RUN
from nbquant.checkpoint._tensor import Tensor


@dataclass(frozen=True, eq=False)
class Filling:
    """Where the values of one parameter, or of a stored buffer, come from."""

    #: The modules that have it, and its name in each: several, if it is tied.
    places: list[tuple[torch.nn.Module, str]]
    tensor: Tensor
    #: For a stack of experts: each one's layers, in the order of its rows.
    layers: Sequence[Tensor]
    #: The other tensors that are stored for its places, with the same values.
    copies: Sequence[Tensor]

    def fill(self, device: torch.device) -> torch.Tensor:
        values = as_torch(self.tensor.read()).to(device)
        return self.put(values.float() if values.is_floating_point() else values)

    def empty(self) -> None:
        self.put(torch.empty(self.tensor.shape, device="meta"))

    def put(self, values: torch.Tensor) -> torch.Tensor:
        parameter = torch.nn.Parameter(values, requires_grad=False)
        for module, name in self.places:
            is_parameter = isinstance(getattr(module, name), torch.nn.Parameter)
            setattr(module, name, parameter if is_parameter else values)
        return parameter


def fillings(
    model: Any, tensors: Sequence[Tensor], family: Family
) -> tuple[dict[Filling, list[str]], list[Tensor]]:
    """Each with the names of its places, and the tensors that are left over.

    Raises `ValueError` if the tensors lack a parameter.
    """
    stacks = {stack.whole: stack.layers for stack in find_stacks(tensors, family)}
    stored = _by_loaded_name([*tensors, *stacks], family, model)
    named: dict[int, dict[str, Tensor | None]] = {}
    state = model.state_dict(keep_vars=True)
    for name, parameter in state.items():
        own = next(filter(None, map(stored.get, _aliases(name))), None)
        named.setdefault(id(parameter), {})[name] = own
    used = {tensor for tied in named.values() for tensor in tied.values() if tensor}
    used.update(layer for whole in used & stacks.keys() for layer in stacks[whole])
    unused = [tensor for tensor in tensors if tensor not in used]
    found = {}
    for tied in named.values():
        parameter = state[first := next(iter(tied))]
        if not any(tied.values()):
            # The model has a default for a buffer, but not if it may be stored under another name.
            if not parameter.is_meta and all(t.shape != parameter.shape for t in unused):
                continue
            raise ValueError(f"{CANNOT_RUN}: none of its tensors is known to be {first}")
        for tensor, names in _sharing(tied).items():
            if (shape := tuple(parameter.shape)) != tensor.shape:
                raise ValueError(
                    f"{CANNOT_RUN}: {tensor.name} has the shape {tensor.shape}, and its config "
                    f"calls for {shape}"
                )
            paths = (name.rpartition(".") for name in names)
            places = [(model.get_submodule(module), own) for module, _, own in paths]
            copies = [t for t in dict.fromkeys(map(tied.get, names)) if t and t is not tensor]
            found[Filling(places, tensor, stacks.get(tensor, ()), copies)] = names
    return found, unused


def _sharing(tied: dict[str, Tensor | None]) -> dict[Tensor, list[str]]:
    """As in transformers, a name that is stored with other values is not tied after all."""
    first = next(filter(None, tied.values()))
    names: dict[Tensor, list[str]] = {}
    for name, own in tied.items():
        if own is None or own is first or np.array_equal(own.read(), first.read()):
            own = first
        names.setdefault(own, []).append(name)
    return names


def _by_loaded_name(tensors: Sequence[Tensor], family: Family, model: Any) -> dict[str, Tensor]:
    """Under each name that a tensor may get. transformers' own choice prevails.

    Its conversions that split or join tensors are left out, so those parameters are not found.
    """
    renamings = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightRenaming)]
    ways = family.loaded_name, str, lambda name: rename_source_key(name, renamings, [])[0]
    return {_without_prefix(rename(tensor.name)): tensor for rename in ways for tensor in tensors}


def _without_prefix(name: str) -> str:
    """Loaders add, drop and move the name of the model's trunk."""
    return ".".join(part for part in name.split(".") if part != "model")


def _aliases(name: str) -> Iterator[str]:
    name = _without_prefix(name)
    yield from endings(name)[: 2 if name.count(".") > 1 else 1]
    yield f"language_model.{name}"


def as_torch(array: np.ndarray) -> torch.Tensor:
    """It shares the memory of a dense, writable array."""
    array = np.require(array, requirements=["C", "W"])
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)
