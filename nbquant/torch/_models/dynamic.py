"""`quantize_model`."""

import sys
from collections import defaultdict
from typing import Any, Literal

import torch
from torch import nn

from nbquant._values.scheme import Scheme
from nbquant.torch._models.described import Described
from nbquant.torch._models.holder import Holder, is_transposed
from nbquant.torch._models.packed import QuantizedEmbedding, QuantizedEmbeddingBag, QuantizedLinear
from nbquant.torch._models.packed_ops import FLOATS
from nbquant.torch._models.prepared import PreparedLayer
from nbquant.torch._models.selection import (
    INT8_PER_CHANNEL,
    Model,
    Patterns,
    Selection,
    Weights,
    listed,
    with_replacements,
)

_TABLES = nn.Embedding, nn.EmbeddingBag


def quantize_model(
    model: Model,
    weights: Weights = INT8_PER_CHANNEL,
    *,
    activations: Literal["dynamic"] | None = "dynamic",
    ignore: Patterns = (),
) -> Model:
    """A copy of `model`, whose linear layers, embeddings and bags hold packed weights. For the CPU.

    It needs no data. Tied weights stay tied. A layer that cannot be held stays as it is, and a
    warning says why.

    Args:
        model: Any module. It is not changed.
        weights: A scheme of up to 8 bits, for a matrix with a row for each output or index. Or a
            dict from patterns to schemes: a layer gets the first that matches, if any.
        activations: `"dynamic"` rounds each input of a linear layer to int8, in groups that have
            scales of their own. With None, inputs are multiplied as floats.
        ignore: Patterns for the modules to leave alone. A pattern is a glob for whole parts of a
            dotted name, such as `"lm_head"` or `"layers.0.*_proj"`, or else `"re:REGEX"`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `activations` is unknown, or a scheme does not fit a matrix.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 64), torch.nn.Linear(64, 2))
    >>> small = nq.torch.quantize_model(model, {"0": nq.Scheme("int4", block=32)})
    >>> [type(layer).__name__ for layer in small]
    ['QuantizedEmbedding', 'Linear']
    """
    if activations not in ("dynamic", None):
        raise ValueError(
            f"activations must be 'dynamic' or None, not {activations!r}: for a scheme, use prepare"
        )
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    selection = Selection(model, (nn.Linear, conv1d, *_TABLES), weights, ignore)
    replacements: dict[nn.Module, nn.Module] = {}
    # Buffers that were made in inference mode could never be loaded into.
    with torch.inference_mode(False):
        for layers, scheme in _groups(selection):
            source: Scheme | Holder = scheme
            # A linear layer goes first, since only it can use no other arrangement.
            for layer in sorted(layers, key=lambda layer: isinstance(layer, _TABLES)):
                source = replacements[layer] = _quantized(layer, source, activations)
        result = with_replacements(model, replacements)
    selection.leave_other_weights(
        "has weights of its own, and is no linear layer or embedding", (PreparedLayer,)
    )
    selection.warn("quantize_model", (PreparedLayer, Described))
    return result


def _groups(selection: Selection) -> list[tuple[list[nn.Module], Scheme]]:
    """The layers to replace, with those that share a weight together."""
    owners: dict[Any, list[nn.Module]] = defaultdict(list)
    for module in selection.names:
        for parameter in module.parameters(recurse=False):
            owners[parameter].append(module)
    groups, seen = [], set()
    for layer in selection.layers:
        if layer in seen:
            continue
        tied = owners.get(dict(layer.named_parameters(recurse=False)).get("weight"), [layer])
        seen.update(tied)
        scheme = selection.scheme_for(*tied)
        if scheme is not None and _can_replace(selection, tied):
            weight: Any = layer.weight
            selection.check_fits(layer, scheme, tuple(weight.shape), most_bits=8)
            groups.append((tied, scheme))
    return groups


def _can_replace(selection: Selection, tied: list[nn.Module]) -> bool:
    """If not, the selection gets the reason for each layer that is not ignored."""
    wanted = [m for m in tied if m in selection.layers and not selection.is_ignored(m)]
    reasons = {layer: selection.obstacle(layer) or _weight_obstacle(layer) for layer in wanted}
    staying = [m for m in tied if reasons.get(m, "it is not wanted")]
    staying = staying or [m for m in tied if is_transposed(m) != is_transposed(tied[0])]
    if staying:
        shared = f"shares its weight with {listed(selection.names[staying[0]][:1])}"
        for layer, reason in reasons.items():
            selection.leave(layer, reason or shared)
    return not staying


def _weight_obstacle(layer: nn.Module) -> str | None:
    weight: Any = layer.weight
    if getattr(layer, "max_norm", None) is not None:
        return "has max_norm, which changes its weight"
    if type(weight) not in (torch.Tensor, nn.Parameter) or weight.layout != torch.strided:
        return f"has a weight that is no plain tensor, but a {type(weight).__name__}"
    if weight.dtype not in FLOATS:
        return f"has a weight of {weight.dtype}, and the kernels take up to 32 bits"
    if weight.device.type not in ("cpu", "meta"):
        return f"is on {weight.device}, and the kernels run on the CPU"
    if not weight.numel():
        return "has an empty weight"
    if not (weight.is_meta or all(end.isfinite() for end in weight.detach().aminmax())):
        return "has a weight that is not finite"
    return None


def _quantized(layer: nn.Module, weights: Scheme | Holder, activations: str | None) -> Holder:
    if isinstance(layer, nn.Embedding):
        return QuantizedEmbedding(layer, weights)
    if isinstance(layer, nn.EmbeddingBag):
        return QuantizedEmbeddingBag(layer, weights)
    return QuantizedLinear(layer, weights, activations)
