"""The type of each tensor: the mix's, unless an option says otherwise."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from nbquant._base.patterns import matches
from nbquant.checkpoint._gguf import mixes
from nbquant.checkpoint._gguf.metadata import Metadata
from nbquant.checkpoint._gguf.tensor_types import OF_DTYPE
from nbquant.checkpoint._gguf_request import GgufRequest
from nbquant.checkpoint._tensor import Tensor


@dataclass(frozen=True)
class Choice:
    tensor: Tensor
    type: str
    #: Why the tensor is left as it is, if it is.
    kept: str | None = None
    #: Whether its rows do not divide into the blocks of the type that it was meant to have.
    is_fallback: bool = False


def choose_types(
    tensors: Sequence[Tensor], metadata: Metadata, request: GgufRequest
) -> list[Choice]:
    """In the order of the new file."""
    tensors = mixes.in_file_order(tensors)
    mix = mixes.Mix(request.mix, metadata, tensors, request.has_importance)
    choices = [_choice(tensor, mix, request) for tensor in tensors]
    matrices = [tensor.name for tensor in tensors if mixes.why_kept(tensor) is None]
    if all(choice.kept for choice in choices):
        raise ValueError(
            f"the model has no matrix to quantize{' but ignored ones' * bool(matrices)}"
        )
    for pattern in request.patterns:
        if not any(matches(name, pattern) for name in matrices):
            warnings.warn(
                f"the pattern {pattern!r} matches no tensor that can be quantized: "
                f"their names in a GGUF file are like {matrices[-1]}",
                stacklevel=2,
            )
    if request.embeddings and not set(matrices) & set(mixes.EMBEDDINGS):
        warnings.warn(f"--embeddings has no effect without {mixes.EMBEDDINGS[0]}", stacklevel=2)
    return choices


def _choice(tensor: Tensor, mix: mixes.Mix, request: GgufRequest) -> Choice:
    is_ignored = any(matches(tensor.name, pattern) for pattern in request.ignore)
    if reason := mixes.why_kept(tensor) or ("ignored" if is_ignored else None):
        return Choice(tensor, OF_DTYPE[tensor.dtype], reason)
    wanted = mix.type_of(tensor)
    if request.embeddings and tensor.name in mixes.EMBEDDINGS:
        wanted = request.embeddings
    for pattern, type in request.layers:
        if matches(tensor.name, pattern):
            wanted = type
    type = mixes.fitted(wanted, tensor)
    return Choice(tensor, type, is_fallback=type != wanted)
