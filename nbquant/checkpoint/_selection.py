"""`Selection`: what happens to each tensor of a checkpoint."""

from dataclasses import dataclass

import nbquant as nq
from nbquant.checkpoint import _gpt_oss
from nbquant.checkpoint._experts import Stack
from nbquant.checkpoint._modules import (
    Architecture,
    is_weight_matrix,
    module_of,
)
from nbquant.checkpoint._storage import Storage
from nbquant.checkpoint._tensor import Tensor

STACKED = "stack of experts"


@dataclass
class Selection:
    architecture: Architecture
    #: The main scheme.
    scheme: nq.Scheme
    #: In the order of writing, with any stack that can be split as its layers.
    tensors: list[Tensor]
    kinds: dict[Tensor, str | None]
    stacks: list[Stack]
    layers: dict[Tensor, Storage]
    #: Every other tensor, and why it stays as it is.
    kept: dict[Tensor, str]
    #: The float type that the source is loaded in.
    source_dtype: str
    #: The one that the checkpoint is loaded in, to which a loader would round the scales.
    dtype: str
    #: What the user should be warned of, if the work goes ahead.
    warnings: list[str]

    def tensors_of(self, *kinds: str) -> list[Tensor]:
        return [tensor for tensor, kind in self.kinds.items() if kind in kinds]

    def layers_of(self, *kinds: str) -> list[Tensor]:
        return [layer for layer in self.layers if self.kinds[layer] in kinds]

    @property
    def is_for_gpt_oss(self) -> bool:
        return any(storage.format == _gpt_oss.FORMAT for storage in self.layers.values())

    @property
    def embeddings(self) -> list[Tensor]:
        return self.layers_of("tokens", "tied")

    @property
    def unnamed_in_vllm(self) -> list[Tensor]:
        """The matrices, compressed or not, that vLLM gives the storage of the first group."""
        matrices = filter(is_weight_matrix, self.tensors)
        return [t for t in matrices if self.architecture.vllm.is_unnamed(module_of(t))]

    @property
    def stacked_layers(self) -> list[Tensor]:
        """The compressed layers that are part of a stack in transformers."""
        stacks = [] if self.architecture.family.unstacks else self.stacks
        return [layer for stack in stacks for layer in stack.layers if layer in self.layers]
