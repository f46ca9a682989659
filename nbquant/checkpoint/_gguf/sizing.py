"""`--size` for a GGUF file, in which llama.cpp takes any type for any matrix."""

import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

from nbquant._base.typing import LayoutName
from nbquant.checkpoint._gguf import tensor_types
from nbquant.checkpoint._gguf.conversion.model import ConvertedModel
from nbquant.checkpoint._gguf.metadata import Metadata
from nbquant.checkpoint._gguf.plan import Choice, choose_types
from nbquant.checkpoint._gguf.writer import file_size, padded_size
from nbquant.checkpoint._gguf_request import GgufRequest
from nbquant.checkpoint._measured import Sensitivity
from nbquant.checkpoint._sizing.allocation import Fit, Offer, allocate, check_budget
from nbquant.checkpoint._sizing.patterns import as_arguments, layer_patterns

#: The types on offer, and the mix after which a file is named if it is mostly of one.
_MIXES = {
    **{"q2_k": "q2_k", "q3_k": "q3_k_s", "q4_k": "q4_k_s", "q5_k": "q5_k_s"},
    **{t: t for t in ("q6_k", "iq4_xs", "iq4_nl", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0")},
}


class GgufSizer:
    """Refuses a budget that is too small as it is made. `metadata` is as long as the new file's."""

    def __init__(
        self, model: ConvertedModel, metadata: Metadata, request: GgufRequest, budget: int
    ) -> None:
        self._model, self._metadata, self._request = model, metadata, request
        #: For each matrix, the types that the user's options and its shape leave.
        self._types: dict[str, dict[str, int]] = {}
        for type in _MIXES:
            for choice in self._choices([("*", type)]):
                if not choice.kept:
                    size = padded_size(metadata, choice.tensor, choice.type)
                    self._types.setdefault(choice.tensor.name, {})[choice.type] = size
        self._names = {model.origins[name].name: name for name in self._types}
        plain = self._choices([])
        fixed = file_size(metadata, [(choice.tensor, choice.type) for choice in plain])
        fixed -= sum(padded_size(metadata, c.tensor, c.type) for c in plain if not c.kept)
        check_budget(budget, fixed + sum(min(sizes.values()) for sizes in self._types.values()))
        self._room = budget - fixed

    @property
    def wanted(self) -> set[str]:
        """The source's matrices whose sensitivities count."""
        return set(self._names)

    def choose(
        self, sensitivities: Iterable[tuple[str, Sensitivity]]
    ) -> tuple[list[Choice], str, Fit]:
        """Also the name of the nearest mix."""
        kl = {name: dict.fromkeys(sizes, 0.0) for name, sizes in self._types.items()}
        for origin, sensitivity in sensitivities:
            costs = kl[self._names[origin]]
            for type in costs.keys() - tensor_types.FLOAT_TYPES:
                costs[type] += sensitivity.kl_in(cast(LayoutName, type))
        menus = [
            [Offer(type, size, kl[name][type]) for type, size in sizes.items()]
            for name, sizes in self._types.items()
        ]
        offers = dict(zip(self._types, allocate(menus, self._room) or (), strict=True))
        shares = Counter[str]()
        for offer in offers.values():
            shares[offer.scheme] += offer.bytes * (offer.scheme in _MIXES)
        usual = shares.most_common(1)[0][0]
        others = {
            n.removesuffix(".weight"): o.scheme for n, o in offers.items() if o.scheme != usual
        }
        layers, mix = [("*", usual), *layer_patterns(others)], _MIXES.get(usual, usual)
        options = as_arguments(mix, None, layers, self._request.ignore)
        return self._choices(layers), mix, Fit(options, sum(o.kl for o in offers.values()))

    def _choices(self, layers: list[tuple[str, str]]) -> list[Choice]:
        """The user's options prevail over `layers`. Idle ones have had their warning."""
        request = self._request
        embeddings = [("token_embd", request.embeddings)] if request.embeddings else []
        request = replace(request, layers=[*layers, *embeddings, *request.layers])
        with warnings.catch_warnings(action="ignore"):
            return choose_types(self._model.tensors, self._model.metadata, request)
