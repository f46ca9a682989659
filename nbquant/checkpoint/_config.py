"""The `quantization_config`, which tells a loader how each module is stored."""

import re
from collections.abc import Sequence
from typing import Any

import nbquant as nq
from nbquant.checkpoint import _gpt_oss
from nbquant.checkpoint._experts import is_stack
from nbquant.checkpoint._families import endings, numberless
from nbquant.checkpoint._modules import HEAD, is_weight_matrix, module_of
from nbquant.checkpoint._plan import Plan
from nbquant.checkpoint._storage import Storage
from nbquant.checkpoint._tensor import Tensor

#: transformers decodes all that it rearranges by the first group whose regex mentions "experts".
#: These match no module, and only point it to a group.
MARK_OF_EXPERTS = "re:^how transformers reads experts$"
#: For FP8 it multiplies codes of any type by their scales, and lets floats pass. For every other
#: scheme, it drops whatever is not packed.
_PLAIN = Storage.of(nq.Scheme("float8_e4m3fn", axis=0))


def quantization_config(plan: Plan) -> dict[str, Any]:
    selection = plan.selection
    if selection.is_for_gpt_oss:
        return _gpt_oss.QUANTIZATION_CONFIG
    names = _Names(plan)
    groups = _groups(plan, names)
    formats = {group["format"] for group in groups}
    config_groups = {f"group_{number}": group for number, group in enumerate(groups)}
    if plan.rearranges_plainly:
        config_groups["unpacked_experts"] = {"targets": [MARK_OF_EXPERTS], **_PLAIN.config}
    ignore = names.of([t for t in selection.kept if is_weight_matrix(t)], None)
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": list(dict.fromkeys([*ignore, *_absent_modules(plan, names)])),
        "config_groups": config_groups,
        **({"dequantize": True} if plan.expands else {}),
    }


def _groups(plan: Plan, names: "_Names") -> list[dict[str, Any]]:
    """The first is for all Linear layers that no other group names."""
    selection = plan.selection
    stacked, embeddings = set(selection.stacked_layers), selection.embeddings
    members: dict[Storage, list[Tensor]] = {}
    for layer, storage in selection.layers.items():
        members.setdefault(storage, []).append(layer)

    of_unnamed = set(map(selection.layers.get, selection.unnamed_in_vllm))

    def claim_to_be_first(storage: Storage) -> tuple[bool, int, bool]:
        dense = [layer for layer in members[storage] if layer not in stacked]
        return storage in of_unnamed, sum(layer not in embeddings for layer in dense), bool(dense)

    groups: list[dict[str, Any]] = []
    for storage in sorted(members, key=claim_to_be_first, reverse=True):
        layers = members[storage]
        if groups:
            targets = names.of(layers, storage)
        else:
            # vLLM's heads are not Linear layers.
            special = [t for t in layers if selection.kinds[t] in ("head", "tokens", "tied")]
            targets = ["Linear", *names.of(special, storage)]
        if any(layer in embeddings for layer in layers):
            targets += map(_regex, plan.tied_modules)
            # vLLM gives many embeddings no name, and finds them only by their class.
            targets += ["VocabParallelEmbedding"] * storage.is_packed
        if groups and not plan.rearranges_plainly and stacked.intersection(layers):
            targets.append(MARK_OF_EXPERTS)
        groups.append({"targets": targets, **storage.config})
    return groups


def _absent_modules(plan: Plan, names: "_Names") -> list[str]:
    """What a loader builds and the checkpoint has no matrix for: tied heads and stacks."""
    selection = plan.selection
    taken = [*names.compressed, *plan.tied_modules]
    tied = dict.fromkeys(["lm_head", *selection.architecture.tied_modules])
    free = [name for name in tied if not any(name in endings(other) for other in taken)]
    absent = [*free, *map(_regex, free)]
    used = {ending for name in taken for ending in endings(numberless(name))}
    derived = [name for name in selection.architecture.family.derived if name not in used]
    absent += map(_regex, derived)
    # vLLM has its own name for the one float matrix that transformers splits into q, k and v.
    if "q_proj" in derived and not any(re.match("w?q", ending) for ending in used):
        absent.append(_regex("qkv_proj"))
    if not any(re.match(HEAD, name) for name in taken):
        absent.append(f"re:{HEAD}")
    if any(map(is_stack, plan.kept)) and not any(".experts." in name for name in taken):
        absent.append(r"re:.*\.experts(\..*)?$")
    return absent


class _Names:
    """Names modules so that every loader finds them, and no others.

    Loaders add, drop and rename prefixes. So a module goes by its stored name, and by the shortest
    ending of that and of its name in transformers that no module with another storage has.
    """

    def __init__(self, plan: Plan) -> None:
        selection = plan.selection
        loaded_name = selection.architecture.family.loaded_name
        self._kinds = selection.kinds
        self._names: dict[Tensor, list[str]] = {}
        self._storages: dict[str, set[Storage | None]] = {}
        for tensor in (t for t in selection.tensors if t.name.endswith(".weight")):
            self._names[tensor] = [*dict.fromkeys([m := module_of(tensor), loaded_name(m)])]
            for ending in (ending for name in self._names[tensor] for ending in _aliases(name)):
                self._storages.setdefault(ending, set()).add(selection.layers.get(tensor))
        self.compressed = [name for layer in selection.layers for name in self._names[layer]]

    def of(self, tensors: Sequence[Tensor], storage: Storage | None) -> list[str]:
        exact: list[str] = []
        regexes: list[str] = []
        for tensor in tensors:
            # Loaders try each name on every module, and warn of a target that adds nothing.
            is_listed = storage is None and ".experts." not in tensor.name
            for name in self._names[tensor]:
                own = [end for end in _aliases(name) if self._storages[end] == {storage}]
                # An ending that starts with a number could mean the same place in another list.
                own = [end for end in own if not end[:1].isdigit()]
                regexes += map(_regex, own[-1:])
                exact += [name] * is_listed if own else [name, f"model.{name}"]
        return list(dict.fromkeys([*exact, *regexes]))


def _aliases(name: str) -> list[str]:
    """Its endings, the best last. Loaders try every regex, so one should do for all experts."""
    of_any_expert = re.sub(r"(?<=\.experts\.)[0-9]+(?=\.)", "#", name)
    general = [end for end in endings(of_any_expert) if not end.startswith("#")]
    return [*(end for end in endings(name) if end not in general), *general]


def _regex(ending: str) -> str:
    """`#` stands for any number. Only `MARK_OF_EXPERTS` may spell out "experts"."""
    pattern = re.escape(ending).replace(r"\#", "[0-9]+").replace("experts", "expert[s]")
    return rf"re:(.*\.)?{pattern}$"
