"""Shows a GGUF file as the float matrices that `report` measures."""

import math

from nbquant.checkpoint._gguf.reader import open_gguf
from nbquant.checkpoint._gguf.tensor_types import OF_DTYPE
from nbquant.checkpoint._tensor import Tensor


def decoded_gguf(source: str) -> tuple[list[Tensor], str | None]:
    """The tensors, and the types that some are decoded from, if any are."""
    model = open_gguf(source)
    types = ", ".join(sorted({tensor.dtype for tensor in model.quantized}))
    return list(map(_as_floats, model.tensors)), types or None


def _as_floats(tensor: Tensor) -> Tensor:
    """Blocks run along the last axis, so the rows of all experts make one matrix."""
    shape = tensor.shape
    if len(shape) > 2:
        shape = math.prod(shape[:-1]), shape[-1]
    dtype = tensor.dtype if tensor.dtype in OF_DTYPE else "float32"
    return Tensor(tensor.name, dtype, shape, lambda: tensor.read().reshape(shape))
