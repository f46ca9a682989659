"""`--size` for a compressed-tensors checkpoint.

What a scheme means for each layer, and what runtimes load, is only ever asked of `plan_for`. The
choice is itself a request, so the options that are printed give the same checkpoint.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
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


class FolderSizer:
    """Refuses a budget that is too small as it is made."""

    def __init__(
        self, plan_for: Callable[[Request], Plan], request: Request, budget: int, shard_size: int
    ) -> None:
        self._plan_for, self._budget, self._shard_size = plan_for, budget, shard_size
        self._plain = plain = plan_for(request)
        names = _scheme_names(list(plain.selection.layers), request.options)
        self._request = request = _spelled_out(request, names)
        #: Why the last request that was turned down does not load.
        self._obstacle = ""
        # In transformers, an embedding that differs from the layers must be int8.
        embeddings = [request.embeddings] if request.embeddings else [None, "int8", _LIKE_LAYERS]
        #: For each scheme of the embedding, what each other gives if all layers have it.
        self._uniform = {scheme: self._uniform_plans(scheme, names) for scheme in embeddings}
        #: For each matrix, the expected KL of each scheme that it could get.
        self._kl: dict[str, dict[nq.Scheme, float]] = {}
        plans = [plan for by_name in self._uniform.values() for plan in by_name.values()]
        for plan in plans:
            for name, storage in _storages(plan).items():
                self._kl.setdefault(name, {})[storage.scheme] = 0.0
        if not plans:
            raise ValueError(
                f"--size has no scheme that loads with these options: {self._obstacle}. Give "
                "--scheme instead"
            )
        check_budget(budget, min(map(self._size_of, plans)))

    @property
    def wanted(self) -> set[str]:
        """The matrices whose sensitivities count."""
        return set(self._kl)

    def choose(self, sensitivities: Iterable[tuple[str, Sensitivity]]) -> tuple[Plan, Fit]:
        measured = set()
        for name, sensitivity in sensitivities:
            measured.add(name)
            for scheme in self._kl[name]:
                self._kl[name][scheme] += sensitivity.kl_in(scheme)
        self._guess_beside(measured)
        found = [pair for embeddings in self._uniform for pair in self._fitting(embeddings)]
        request, plan = min(found, key=lambda pair: (self._kl_of(pair[1]), self._size_of(pair[1])))
        if "vLLM" in _runtimes(self._plain) - _runtimes(plan):
            plan.selection.warnings.append(
                "--size has compressed the embedding, to which vLLM cannot tie a head. For vLLM, "
                f"add --ignore {module_of(plan.selection.embeddings[0])}"
            )
        options = as_arguments(request.scheme, request.embeddings, request.layers, request.ignore)
        return plan, Fit(options, self._kl_of(plan, measured))

    def _guess_beside(self, measured: Collection[str]) -> None:
        """A matrix that the text does not reach, such as a tower's, is taken to be a typical one.

        Each further bit leaves a quarter of the squared error.
        """
        sizes = {tensor.name: tensor.size for tensor in self._plain.selection.tensors}
        rates = [
            kl * 4.0**scheme.format.bits / sizes[name]
            for name in measured
            for scheme, kl in self._kl[name].items()
        ]
        rate = float(np.median(rates or [1]))
        for name in self._kl.keys() - measured:
            self._kl[name] = {s: rate * sizes[name] / 4.0**s.format.bits for s in self._kl[name]}

    def _uniform_plans(self, embeddings: str | None, names: Sequence[str]) -> dict[str, Plan]:
        plans = {name: self._loadable(self._uniform_request(embeddings, name)) for name in names}
        return {name: plan for name, plan in plans.items() if plan}

    def _uniform_request(self, embeddings: str | None, scheme: str) -> Request:
        embeddings = scheme if embeddings == _LIKE_LAYERS else embeddings
        return replace(self._request, scheme=scheme, embeddings=embeddings)

    def _loadable(self, request: Request) -> Plan | None:
        """None unless it loads wherever the user's options do without `--size`.

        But a tied embedding is most of a small model, and so is worth the loss of vLLM.
        """
        try:
            plan = self._plan_for(request)
        except ValueError as refusal:
            self._obstacle = str(refusal)
            return None
        is_tied = plan.selection.embeddings and plan.selection.architecture.is_tied
        for lost in _runtimes(self._plain) - _runtimes(plan) - ({"vLLM"} if is_tied else set()):
            self._obstacle = f"in {lost}, {plan.caveats[lost]}"
            return None
        return plan

    def _fitting(self, embeddings: str | None) -> Iterator[tuple[Request, Plan]]:
        """The uniform plans within the budget, and the best mixes. Some families take no mix."""
        for name, plan in self._uniform[embeddings].items():
            if self._size_of(plan) <= self._budget:
                yield self._uniform_request(embeddings, name), plan
        for is_by_layer in (False,) if embeddings == _LIKE_LAYERS else (False, True):
            if self._uniform[embeddings] and (mix := self._best_mix(embeddings, is_by_layer)):
                yield mix

    def _best_mix(self, embeddings: str | None, is_by_layer: bool) -> tuple[Request, Plan] | None:
        uniform = self._uniform[embeddings]
        units, first = _units(list(uniform.values()), is_by_layer), next(iter(uniform.values()))
        storages = {name: _storages(plan) for name, plan in uniform.items()}
        menus = [[self._offer(n, s, unit) for n, s in storages.items()] for unit in units.values()]
        # What is left beside the bytes that no choice changes.
        room = self._budget - self._size_of(first) + sum(menu[0].bytes for menu in menus)
        while offers := allocate(menus, room):
            request = self._request_for(embeddings, units, offers)
            if not (plan := self._loadable(request)):
                break
            if (excess := self._size_of(plan) - self._budget) <= 0:
                return request, plan
            # A mix can cost more than its parts, as when a tower must then stay floats.
            room = sum(offer.bytes for offer in offers) - excess
        return None

    def _offer(self, scheme: str, storages: _Storages, unit: Sequence[Tensor]) -> Offer:
        size = sum(_stored_bytes(layer, storages.get(layer.name)) for layer in unit)
        kl = sum(self._kl[t.name][storages[t.name].scheme] for t in unit if t.name in storages)
        return Offer(scheme, size, kl)

    def _request_for(
        self, embeddings: str | None, units: dict[str, list[Tensor]], offers: Sequence[Offer]
    ) -> Request:
        """Experts get the main scheme, since a pattern that names them is meant for vLLM alone."""
        chosen = {unit: offer.scheme for unit, offer in zip(units, offers, strict=True)}
        main = chosen.get(_EXPERTS) or Counter(chosen.values()).most_common(1)[0][0]
        request = self._uniform_request(embeddings, chosen.get(_ALL, main))
        kinds = {tensor.name: kind for tensor, kind in self._plain.selection.kinds.items()}
        others = {
            module_of(layer): scheme
            for unit, scheme in chosen.items()
            for layer in units[unit]
            if scheme != main and kinds[layer.name] not in ("tokens", "tied")
        }
        return replace(request, scheme=main, layers=layer_patterns(others) + request.layers)

    def _kl_of(self, plan: Plan, among: Collection[str] | None = None) -> float:
        storages = _storages(plan)
        names = [name for name in storages if among is None or name in among]
        return sum(self._kl[name][storages[name].scheme] for name in names)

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


def _spelled_out(request: Request, names: Sequence[str]) -> Request:
    """Moves the user's options into the names of their integer schemes, as `names` have them."""
    options = request.options
    # The first name of each width. But int8 by itself means a scale for each channel.
    spellings = {name.partition("-")[0]: name for name in reversed(names)}
    if not (options.group_size or options.asymmetric):
        del spellings["int8"]
    embeddings = request.embeddings
    if embeddings and embeddings != "int8":
        embeddings = spellings.get(embeddings, embeddings)
    return replace(
        request,
        options=Options(clip_search=options.clip_search),
        layers=[(pattern, spellings.get(name, name)) for pattern, name in request.layers],
        embeddings=embeddings,
    )


def _units(uniform: Sequence[Plan], is_by_layer: bool) -> dict[str, list[Tensor]]:
    """The layers that the user has left open, in sets that must share a scheme."""
    selection, storages = uniform[0].selection, list(map(_storages, uniform))
    unnamed, units = set(selection.unnamed_in_vllm), dict[str, list[Tensor]]()
    for layer in selection.tensors:
        if len({(own := each.get(layer.name)) and own.scheme for each in storages}) == 1:
            continue
        if is_expert(layer):
            unit = _EXPERTS
        elif is_by_layer and layer not in unnamed:
            unit = selection.architecture.uniform_name(layer)
        else:
            unit = _ALL
        units.setdefault(unit, []).append(layer)
    return units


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
