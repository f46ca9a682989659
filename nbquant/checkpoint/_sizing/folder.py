"""`--size` for a compressed-tensors checkpoint.

What a scheme means for each layer, and what runtimes load, is only ever asked of `plan_for`. The
choice is itself a request, so the options that are printed give the same checkpoint.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

import nbquant as nq
from nbquant.checkpoint._experts import is_expert
from nbquant.checkpoint._measured import Sensitivity
from nbquant.checkpoint._modules import module_of
from nbquant.checkpoint._plan import Plan
from nbquant.checkpoint._request import Request
from nbquant.checkpoint._schemes import Options, fitting_group_size
from nbquant.checkpoint._sizing.allocation import Fit, Offer, allocate, check_budget
from nbquant.checkpoint._sizing.patterns import as_arguments, layer_patterns
from nbquant.checkpoint._storage import Storage
from nbquant.checkpoint._tensor import Tensor

#: The most that a safetensors header takes: a tensor's entry without its name, and the rest.
_ENTRY_BYTES, _FILE_BYTES = 100, 48
#: The units of layers that share a scheme, besides those that are fused.
_EXPERTS, _ALL = "experts", "all"
#: In place of a scheme for the embedding: that of the layers.
_LIKE_LAYERS = "like layers"

#: Each matrix's storage in a plan, by its name. One that stays a float has none.
_Storages: TypeAlias = dict[str, Storage]


@dataclass(frozen=True)
class _Way:
    """Not every runtime and family takes a scheme for each layer, or for the embedding its own."""

    is_mixed: bool
    embeddings: str | None


class FolderSizer:
    """Refuses a budget that is too small as it is made."""

    def __init__(
        self, plan_for: Callable[[Request], Plan], request: Request, budget: int, shard_size: int
    ) -> None:
        self._plan_for, self._budget, self._shard_size = plan_for, budget, shard_size
        self._plain = plain = plan_for(request)
        self._request = replace(request, options=Options(clip_search=request.options.clip_search))
        self._tensors = {tensor.name: tensor for tensor in plain.selection.tensors}
        names = _scheme_names(list(plain.selection.layers), request.options)
        ways = [_Way(is_mixed, request.embeddings) for is_mixed in (True, False)]
        if not request.embeddings:
            ways += [_Way(True, "int8"), _Way(False, _LIKE_LAYERS)]
        #: For each way, what each scheme gives if all layers have it.
        self._uniform = {way: self._uniform_plans(way, names) for way in ways}
        self._kl: Counter[tuple[str, nq.Scheme]] = Counter()
        self._schemes: dict[str, set[nq.Scheme]] = {}
        plans = [plan for by_name in self._uniform.values() for plan in by_name.values()]
        for plan in plans:
            for layer, storage in plan.selection.layers.items():
                self._schemes.setdefault(layer.name, set()).add(storage.scheme)
        if not plans:
            raise ValueError("--size has no scheme that loads with these options: give --scheme")
        check_budget(budget, min(map(self._size_of, plans)))

    @property
    def wanted(self) -> set[str]:
        """The matrices whose sensitivities count."""
        return set(self._schemes)

    def choose(self, sensitivities: Iterable[tuple[str, Sensitivity]]) -> tuple[Plan, Fit]:
        for name, sensitivity in sensitivities:
            for scheme in self._schemes[name]:
                self._kl[name, scheme] += sensitivity.kl_in(scheme)  # type: ignore[assignment]
        found = [pair for way in self._uniform for pair in self._fitting(way)]
        request, plan = min(found, key=lambda pair: (self._kl_of(pair[1]), self._size_of(pair[1])))
        if "vLLM" in _runtimes(self._plain) - _runtimes(plan):
            plan.selection.warnings.append(
                "--size has compressed the embedding, to which vLLM cannot tie a head. For vLLM, "
                f"add --ignore {module_of(plan.selection.embeddings[0])}"
            )
        options = as_arguments(request.scheme, request.embeddings, request.layers, request.ignore)
        return plan, Fit(options, self._kl_of(plan))

    def _uniform_plans(self, way: _Way, names: Sequence[str]) -> dict[str, Plan]:
        plans = {name: self._loadable(self._uniform_request(way, name)) for name in names}
        return {name: plan for name, plan in plans.items() if plan}

    def _uniform_request(self, way: _Way, scheme: str) -> Request:
        embeddings = scheme if way.embeddings == _LIKE_LAYERS else way.embeddings
        return replace(self._request, scheme=scheme, embeddings=embeddings)

    def _loadable(self, request: Request) -> Plan | None:
        """None unless it loads wherever the user's options do without `--size`.

        But a tied embedding is most of a small model, and so is worth the loss of vLLM.
        """
        with contextlib.suppress(ValueError):
            plan = self._plan_for(request)
            selection = plan.selection
            is_tied = selection.embeddings and selection.architecture.is_tied
            if _runtimes(self._plain) - _runtimes(plan) <= ({"vLLM"} if is_tied else set()):
                return plan
        return None

    def _fitting(self, way: _Way) -> Iterator[tuple[Request, Plan]]:
        """The plans of that way within the budget: the uniform ones, and the best mix."""
        uniform = self._uniform[way]
        for name, plan in uniform.items():
            if self._size_of(plan) <= self._budget:
                yield self._uniform_request(way, name), plan
        if not uniform:
            return
        units, first = self._units(way), next(iter(uniform.values()))
        storages = {name: _storages(plan) for name, plan in uniform.items()}
        menus = [[self._offer(n, s, unit) for n, s in storages.items()] for unit in units.values()]
        # The bytes that no choice changes, and then also any that the menus have missed.
        room = self._budget - self._size_of(first) + sum(menu[0].bytes for menu in menus)
        while offers := allocate(menus, room):
            request = self._request_for(way, units, offers)
            if not (mixed := self._loadable(request)):
                return
            if (excess := self._size_of(mixed) - self._budget) <= 0:
                yield request, mixed
                return
            room = min(room, sum(offer.bytes for offer in offers)) - excess

    def _units(self, way: _Way) -> dict[str, list[Tensor]]:
        """The layers that the user has left open, in sets that must share a scheme."""
        plans = list(self._uniform[way].values())
        selection, storages = plans[0].selection, list(map(_storages, plans))
        unnamed, units = set(selection.unnamed_in_vllm), dict[str, list[Tensor]]()
        for layer in selection.tensors:
            if len({(own := each.get(layer.name)) and own.scheme for each in storages}) == 1:
                continue
            if is_expert(layer):
                unit = _EXPERTS
            elif way.is_mixed and layer not in unnamed:
                unit = selection.architecture.uniform_name(layer)
            else:
                unit = _ALL
            units.setdefault(unit, []).append(layer)
        return units

    def _offer(self, scheme: str, storages: _Storages, unit: Sequence[Tensor]) -> Offer:
        size = sum(_stored_bytes(layer, storages.get(layer.name)) for layer in unit)
        kl = sum(self._kl[t.name, storages[t.name].scheme] for t in unit if t.name in storages)
        return Offer(scheme, size, kl)

    def _request_for(
        self, way: _Way, units: dict[str, list[Tensor]], offers: Sequence[Offer]
    ) -> Request:
        """Experts get the main scheme, since a pattern that names them is meant for vLLM alone."""
        chosen = {unit: offer.scheme for unit, offer in zip(units, offers, strict=True)}
        main = chosen.get(_EXPERTS) or Counter(chosen.values()).most_common(1)[0][0]
        request = self._uniform_request(way, chosen.get(_ALL, main))
        kinds = self._plain.selection.kinds
        others = {
            module_of(layer): scheme
            for unit, scheme in chosen.items()
            for layer in units[unit]
            if scheme != main and kinds.get(layer) not in ("tokens", "tied")
        }
        return replace(request, scheme=main, layers=layer_patterns(others) + request.layers)

    def _kl_of(self, plan: Plan) -> float:
        return sum(self._kl[name, storage.scheme] for name, storage in _storages(plan).items())

    def _size_of(self, plan: Plan) -> int:
        """At least that of the weight files."""
        layers = plan.selection.layers
        size = sum(_stored_bytes(tensor, layers.get(tensor)) for tensor in plan.tensors)
        for layer, heads in plan.borrowers.items():
            scales = layers[layer].sizes(*layer.shape)["weight_scale"]
            size += sum(scales + len(f"{head}.weight_scale") + _ENTRY_BYTES for head in heads)
        return size + _FILE_BYTES * min(len(plan.tensors), 2 * size // self._shard_size + 1)


def _scheme_names(layers: Sequence[Tensor], options: Options) -> list[str]:
    """A scale for each channel is enough for int8. Zero points pay only at the narrow end."""
    size = options.group_size or fitting_group_size(layers)
    groups = "channel" if isinstance(size, str) else f"g{size}"
    symmetric = [f"int{bits}-{groups}" for bits in range(2, 9)]
    if options.asymmetric:
        return [f"{name}-asym" for name in symmetric]
    per_channel = ["int8-channel"] * (options.group_size is None)
    return [*symmetric, *(f"{name}-asym" for name in symmetric[:-1]), *per_channel]


def _runtimes(plan: Plan) -> set[str]:
    return {*plan.loads_in, *plan.unchecked_in}


def _storages(plan: Plan) -> _Storages:
    return {layer.name: storage for layer, storage in plan.selection.layers.items()}


def _stored_bytes(tensor: Tensor, storage: Storage | None) -> int:
    """With its entries in the header."""
    if storage:
        sizes = storage.sizes(*tensor.shape)
        return sum(size + len(tensor.name + name) + _ENTRY_BYTES for name, size in sizes.items())
    size = (
        tensor.size * np.dtype(tensor.dtype).itemsize if tensor.is_float else tensor.read().nbytes
    )
    return size + len(tensor.name) + _ENTRY_BYTES
