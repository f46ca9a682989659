"""Tells a model's Linear layers from its other modules.

A checkpoint does not record its modules' classes. Names tell most of them, and the table of
families corrects the rest. A doubtful module is left alone: that only costs space.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nbquant._base.patterns import matches
from nbquant.checkpoint._experts import is_expert
from nbquant.checkpoint._families import (
    Family,
    VllmFamily,
    architecture_of,
    family_of,
    settings,
    task_of,
    vllm_family_of,
)
from nbquant.checkpoint._tensor import Tensor

#: Output layers that transformers can tie to the embedding. Checkpoints often omit them.
HEAD = (
    r"(.*\.)?(\w*lm_head(\.decoder|\.out_proj)?|predictions\.decoder|vocab_projector)$"
    r"|(decoder|proj_out|output_projection|unembedding_projection|output|head|embed_out|lm_loss"
    r"|pred_layer\.proj)$"
)
_TOKENS = re.compile(r"embed_tokens(_per_layer)?|(word|tok)_embeddings|token_embedding|wte|shared")
_EMBEDDING = re.compile(
    r"emb|position|codebook|bias|_tokens?$|^(wpe|w|pe_k|query_feat|reference_points)$"
)
_ROUTER = re.compile(r"router|^(gate|shared_expert_gate)$")
_TOWER = re.compile(r"vision|visual|image_(tower|encoder)|(audio|speech)_(tower|encoder|model)")
#: Siblings that inference engines fuse into one matrix, in any family, in the order of its rows.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("fc12", "fc11"),
)
#: Each kind of module that has a matrix, and why it is left alone unless an option names it.
REASONS = {
    "linear": None,
    "head": None,
    "tied": "head tied to the embedding",
    "tokens": "embedding",
    "embedding": "embedding",
    "norm": "norm",
    "router": "router of a mixture of experts",
    "conv1d": "Conv1D, which only transformers reads compressed",
    "vllm floats": "layer that vLLM reads only as floats",
    "shared": "layer that several modules share",
    "other": "not the weight of a Linear layer",
    "converted": "rearranged by transformers as it loads",
    # The same, by code that loses floats if the model's experts are packed.
    "fragile": "rearranged by transformers as it loads",
}


@dataclass(frozen=True)
class Architecture:
    """All that is known of a model before its weights are read."""

    config: Mapping[str, Any]

    @cached_property
    def family(self) -> Family:
        return family_of(self.config)

    @cached_property
    def vllm(self) -> VllmFamily:
        return vllm_family_of(self.config)

    @cached_property
    def is_tied(self) -> bool:
        stated = list(settings(self.config, "tie_word_embeddings"))
        # A part's setting does not replace the default of the whole.
        is_open = "tie_word_embeddings" not in self.config if self.family.is_known else not stated
        return any(stated) or (is_open and self.family.ties_by_default)

    @property
    def tied_modules(self) -> list[str]:
        """Those that share the token embedding's weight, by their names in transformers."""
        task = task_of(architecture_of(self.config)) or "ForCausalLM"
        usual = ["lm_head"] if task == "ForCausalLM" else []
        tied = list(self.family.tied.get(task, usual))
        if self.is_tied:
            return tied
        # Flan-T5 has a head of its own, but one embedding for its encoder and its decoder.
        return [name for name in tied if self.family.always_ties and kind_by_name(name) != "head"]

    def kind_of(self, tensor: Tensor) -> str | None:
        """One of `REASONS`, or None unless the tensor is a module's `weight`."""
        if not tensor.name.endswith(".weight"):
            return None
        module = module_of(tensor)
        kind = self.family.kind_of(module) or kind_by_name(module)
        if kind == "converted" and kind_by_name(module) == "router":
            return "router"
        if kind == "head" and self.is_tied:
            return "tied"
        if kind in ("linear", "head") and self.vllm.needs_floats(module):
            return "vllm floats"
        return kind

    def is_matched(self, name: str, pattern: str) -> bool:
        """A pattern may use the stored name, or the one that transformers shows."""
        return matches(name, pattern) or matches(self.family.loaded_name(name), pattern)

    def fused_name(self, layer: Tensor) -> str:
        """A name that is the same for the layers that are fused with each other."""
        parent, _, role = module_of(layer).rpartition(".")
        return f"{parent}.{self._first_roles.get(role, role)}"

    def is_fused_before_another(self, layer: Tensor) -> bool:
        return any(module_of(layer).rpartition(".")[2] in roles[:-1] for roles in self._fusions)

    def uniform_name(self, layer: Tensor) -> str:
        """A name that is the same for fused layers, and for all experts of a block."""
        return layer.name.rsplit(".", 3)[0] if is_expert(layer) else self.fused_name(layer)

    @cached_property
    def _fusions(self) -> list[Sequence[str]]:
        return [*FUSED, *self.vllm.fused, *self.family.stacks.values()]

    @cached_property
    def _first_roles(self) -> dict[str, str]:
        sets: list[set[str]] = []
        for roles in map(set, self._fusions):
            joined = roles.union(*(other for other in sets if other & roles))
            sets = [*(other for other in sets if not other & roles), joined]
        return {role: min(roles) for roles in sets for role in roles}


def module_of(tensor: Tensor) -> str:
    return tensor.name.removesuffix(".weight")


def tower_of(name: str) -> str | None:
    """The module that takes in images or sound for a language model, if `name` is within it."""
    return next((part for part in name.split(".") if _TOWER.match(part)), None)


def is_weight_matrix(tensor: Tensor) -> bool:
    return tensor.name.endswith(".weight") and len(tensor.shape) == 2


def kind_by_name(module: str) -> str:
    # The last part of the name that is not an index into a list of modules.
    role = re.sub(r"(\.[0-9]+)+$", "", module).rpartition(".")[2].lower()
    if "norm" in role:
        return "norm"
    if re.match(HEAD, module):
        return "head"
    if _TOKENS.fullmatch(module.rpartition(".")[2]):
        return "tokens"
    if _EMBEDDING.search(role):
        return "embedding"
    return "router" if _ROUTER.search(role) or ".router." in module else "linear"


def reason_of_shape(tensor: Tensor) -> str | None:
    """Why the format cannot hold this tensor, whatever its module is."""
    if not tensor.is_float:
        return "not floating-point"
    if is_weight_matrix(tensor):
        return None if tensor.size else "empty"
    if tensor.name.endswith("bias"):
        return "bias"
    if not tensor.name.endswith(".weight"):
        return REASONS["other"]
    return "norm" if len(tensor.shape) < 2 else "convolution, or stack of matrices"
