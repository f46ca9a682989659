"""Arranges a selection so that transformers and vLLM load it, and says which of them will."""

from dataclasses import dataclass
from functools import cached_property

from nbquant.checkpoint import _in_transformers, _in_vllm
from nbquant.checkpoint._experts import replaced
from nbquant.checkpoint._families import endings
from nbquant.checkpoint._modules import module_of
from nbquant.checkpoint._request import Request
from nbquant.checkpoint._selection import Selection
from nbquant.checkpoint._tensor import Tensor


@dataclass(frozen=True)
class Plan:
    selection: Selection
    #: In the order of writing, with each stack of experts whole or in layers, as it will be stored.
    tensors: list[Tensor]
    kept: dict[Tensor, str]
    #: Whether transformers expands the weights as it reads them.
    expands: bool
    #: Whether it must be told that no tensor which it rearranges is packed.
    rearranges_plainly: bool
    loads_in: tuple[str, ...]
    unchecked_in: tuple[str, ...]
    #: For a runtime, why it does not load the checkpoint, or what to mind when it does.
    caveats: dict[str, str]

    @property
    def tied_modules(self) -> list[str]:
        """Those that transformers builds compressed, and fills from the embedding."""
        is_shared = self.selection.embeddings and not self.expands
        return self.selection.architecture.tied_modules if is_shared else []

    @cached_property
    def borrowers(self) -> dict[Tensor, list[str]]:
        """The embedding, and those of `tied_modules` that the checkpoint does not have."""
        family, embeddings = self.selection.architecture.family, self.selection.embeddings
        stored = [family.loaded_name(module_of(layer)) for layer in embeddings]
        absent = [m for m in self.tied_modules if not any(m in endings(name) for name in stored)]
        owners = [t for t in embeddings if self.selection.kinds[t] == "tokens"]
        # A head follows the decoder's embedding, if the encoder has another.
        usual = [t for t in owners if not module_of(t).endswith("_per_layer")] or owners
        return {min(usual, key=lambda layer: "encoder" in layer.name): absent} if absent else {}


def plan(selection: Selection, request: Request, has_sentence_modules: bool) -> Plan:
    """Raises `ValueError` if transformers would not load it, unless it is meant for vLLM."""
    expands = _in_transformers.should_expand(selection, has_sentence_modules)
    if not expands:
        _in_transformers.unpack_int8(selection)
        _in_transformers.spare_towers(selection)
    has_packed_stacks = any(selection.layers[t].is_packed for t in selection.stacked_layers)
    whole = _in_transformers.stacks_to_keep_whole(selection, has_packed_stacks)
    obstacles = {
        "transformers": next(_in_transformers.obstacles(selection, expands), None),
        "vLLM": next(_in_vllm.obstacles(selection, whole), None),
    }
    if problem := obstacles["transformers"]:
        refusal = f"transformers would not load this checkpoint: {problem}"
        if not _may_be_for_vllm(selection, request):
            raise ValueError(refusal)
        if obstacles["vLLM"]:
            raise ValueError(f"{refusal}. Nor would vLLM: {obstacles['vLLM']}")
        selection.warnings.append(f"only vLLM loads this checkpoint. In transformers, {problem}")
    if has_sentence_modules:
        late = "it needs one scheme for all layers and embeddings"
        late += ", and so no --embeddings beside --activations" * request.activations
        obstacles["sentence-transformers"] = problem or (None if expands else late)
    possible = [runtime for runtime, why in obstacles.items() if not why]
    unchecked = tuple(runtime for runtime in possible if not _is_checked(selection, runtime))
    loads_in = tuple(runtime for runtime in possible if runtime not in unchecked)
    caveats = {runtime: why for runtime, why in obstacles.items() if why}
    remarks = {
        "transformers": "; ".join(_in_transformers.remarks(selection, expands)),
        "vLLM": "; ".join(_in_vllm.remarks(selection)),
    }
    caveats |= {runtime: text for runtime, text in remarks.items() if text and runtime in loads_in}
    if not selection.architecture.family.is_known:
        selection.warnings.append(
            f"the model type {selection.architecture.config.get('model_type')!r} is unchecked: its "
            "modules are told by their names, so compare the new model's outputs with the source's"
        )

    tensors = replaced(selection.tensors, whole, split=False)
    reasons = selection.kept | {stack.whole: selection.kept[stack.layers[0]] for stack in whole}
    kept = {tensor: reasons[tensor] for tensor in tensors if tensor not in selection.layers}
    # Experts that transformers would misread are called plain too, so that it raises instead.
    is_rearranged = selection.stacks or "fragile" in selection.kinds.values()
    plainly = bool(is_rearranged and (problem or not has_packed_stacks))
    return Plan(selection, tensors, kept, expands, plainly, loads_in, unchecked, caveats)


def _may_be_for_vllm(selection: Selection, request: Request) -> bool:
    """A checkpoint that is known to load nowhere is written only if the user insists."""
    vllm = selection.architecture.vllm
    if request.names_experts:
        return vllm.is_known
    return vllm.is_checked and bool(request.layers or request.embeddings)


def _is_checked(selection: Selection, runtime: str) -> bool:
    architecture = selection.architecture
    return architecture.vllm.is_checked if runtime == "vLLM" else architecture.family.is_known
