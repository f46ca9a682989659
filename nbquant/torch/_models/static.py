"""`prepare` and `convert`."""

import copy
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from nbquant._base import checks
from nbquant._base.formats import Int
from nbquant._observers.observer import MinMaxObserver, Observer
from nbquant._ops.choose import quantize_dynamic
from nbquant._values.scheme import Scheme, recipe_of
from nbquant.torch._models.described import Described
from nbquant.torch._models.graph import Flow
from nbquant.torch._models.int8 import Int8Layer
from nbquant.torch._models.layer_kinds import KINDS
from nbquant.torch._models.packed import QuantizedLinear
from nbquant.torch._models.prepared import PreparedLayer
from nbquant.torch._models.selection import (
    INT8_PER_CHANNEL,
    Model,
    Patterns,
    Selection,
    Weights,
    checked_patterns,
    is_named,
    listed,
    names_in,
    warn_of_idle_patterns,
    with_replacements,
)
from nbquant.torch._observed import FakeQuantize, freeze, has_qparams

UINT8_PER_TENSOR = Scheme("uint8")
_NO_DATA = "have seen no data (run the model first, or ignore those that it never calls)"


def prepare(
    model: Model,
    weights: Weights = INT8_PER_CHANNEL,
    activations: Scheme | Observer | None = UINT8_PER_TENSOR,
    *,
    ignore: Patterns = (),
) -> Model:
    """A copy of `model` whose `Linear`, `Conv1d` and `Conv2d` layers round weights and inputs.

    Show it data or train it, and then `convert` it. It observes in both modes, until `freeze`.
    A batch norm or a max pool that alone follows a layer is folded into it. A layer that cannot be
    prepared stays as it is, and a warning says why.

    Args:
        model: Any module, on any device. It is not changed.
        weights: As in `quantize_model`. A convolution's matrix is `weight.flatten(1)`.
        activations: The scheme of each layer's input, for a `MinMaxObserver`. Or an observer, of
            which each layer gets an empty copy. None leaves inputs as they are.
        ignore: As in `quantize_model`. A norm or a pool that is named here is not folded.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A scheme does not fit a matrix, or an observer.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Conv1d(3, 8, 3), torch.nn.BatchNorm1d(8))
    >>> [type(module).__name__ for module in nq.torch.prepare(model)]
    ['PreparedLayer', 'Identity']
    """
    if not isinstance(activations, Scheme | Observer | None):
        raise TypeError(
            f"activations must be a Scheme, an Observer or None, not {type(activations).__name__}"
        )
    observer = MinMaxObserver(activations) if isinstance(activations, Scheme) else activations
    selection = Selection(model, KINDS, weights, ignore)
    schemes = _schemes(selection)
    # Parameters that were made in inference mode could never be trained.
    with torch.inference_mode(False):
        flow = Flow(model, selection.names, schemes)
        copies: dict[int, Any] = {}
        replacements: dict[nn.Module, nn.Module] = {}
        for layer, scheme in schemes.items():
            followers = flow.followers(layer, selection.is_ignored)
            own: Any = copy.deepcopy(layer, copies)
            norm, pool = copy.deepcopy(followers, copies)
            quantizer = None if observer is None else _quantizer(observer).to(own.weight.device)
            replacements[layer] = PreparedLayer(
                own, scheme, quantizer, norm, pool, flow.hides_strides(layer)
            )
            replacements |= {each: nn.Identity().train(each.training) for each in followers if each}
        result = with_replacements(model, replacements, copies)
    for norm, reason in flow.missed_norms.items():
        if schemes and not selection.is_ignored(norm):
            selection.leave(norm, f"is a batch norm that cannot be folded: it {reason}")
    usual = nn.Embedding, nn.EmbeddingBag, PreparedLayer
    selection.leave_other_weights(
        "has weights of its own, and is no Linear, Conv1d or Conv2d", usual
    )
    selection.warn("prepare", (PreparedLayer, Described))
    return result


def _quantizer(template: Observer) -> FakeQuantize:
    return FakeQuantize(copy.copy(template).reset(), observe_in_eval=True)


def _schemes(selection: Selection) -> dict[nn.Module, Scheme]:
    schemes = {}
    for layer in selection.layers:
        scheme = selection.scheme_for(layer)
        if scheme is None or selection.is_ignored(layer):
            continue
        if isinstance(layer, NonDynamicallyQuantizableLinear):
            selection.leave(layer, "is never called: its parent multiplies by its weight")
        elif reason := selection.obstacle(layer):
            selection.leave(layer, reason)
        else:
            weight: Any = layer.weight
            selection.check_fits(layer, scheme, tuple(weight.flatten(1).shape))
            schemes[layer] = scheme
    return schemes


def convert(prepared: Model, *, ignore: Patterns = ()) -> Model:
    """A copy of a prepared model, in eval mode and on the CPU, whose layers hold integer codes.

    A layer whose weight and input have integer formats of up to 8 bits, with one scale for each
    output and one for the input, becomes an `Int8Layer`. Another linear layer becomes a
    `QuantizedLinear`. Any other, or one that `ignore` names, stays a frozen `PreparedLayer`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: No layer is prepared, or one has seen no data or is not finite. It names them.

    >>> import torch
    >>> prepared = nq.torch.prepare(torch.nn.Conv2d(3, 8, 3))
    >>> _ = prepared(torch.randn(4, 3, 16, 16))
    >>> nq.torch.convert(prepared)
    Int8Conv2d(3, 8, kernel_size=(3, 3), stride=(1, 1))
    """
    names = names_in(checks.instance("prepared", prepared, nn.Module))
    patterns = checked_patterns(ignore)
    layers = [module for module in names if isinstance(module, PreparedLayer)]
    if not layers:
        raise ValueError("prepared must be a model from prepare, but it has no prepared layer")
    warn_of_idle_patterns(patterns, names)
    layers = [layer for layer in layers if not is_named(names[layer], patterns)]
    _check_ready({names[layer][0]: layer for layer in layers})
    with torch.inference_mode(False), torch.no_grad():
        converted = {layer: _converted(layer) for layer in layers}
        replacements: Any = {old: new for old, new in converted.items() if new is not None}
        result = freeze(with_replacements(prepared, replacements)).cpu().eval()
    for module in result.modules():
        if isinstance(module, PreparedLayer):
            module.returns_contiguous = not module.hides_strides
    if left := [names[layer][0] for layer in layers if converted[layer] is None]:
        warnings.warn(
            f"convert left {listed(left)} rounding in floating point: the int8 layers take "
            "integers of up to 8 bits with whole zero points, and one scale for the input and "
            "at most one for each output",
            stacklevel=2,
        )
    return result


def _check_ready(layers: dict[str, PreparedLayer]) -> None:
    faults = defaultdict(list)
    for name, layer in layers.items():
        tensors = (tensor for tensor in layer.folded() if tensor is not None)
        if layer.input_quantizer is not None and not has_qparams(layer.input_quantizer):
            faults[_NO_DATA].append(name)
        elif layer.weight.is_meta or not all(tensor.isfinite().all() for tensor in tensors):
            faults["have a weight or a bias that is not finite"].append(name)
    if faults:
        problems = (f"these layers {fault}: {listed(own, 100)}" for fault, own in faults.items())
        raise ValueError("; ".join(problems))


def _converted(layer: PreparedLayer) -> nn.Module | None:
    (weight, bias), quantizer, scheme = layer.folded(), layer.input_quantizer, layer.scheme
    scheme = scheme.replace(rounding="nearest_even") if scheme.rounding == "stochastic" else scheme
    takes_codes = quantizer is not None and _is_int8(quantizer.observer.scheme, (None,))
    if quantizer and takes_codes and _is_int8(scheme, (None, 0, -2)):
        rows = quantize_dynamic(weight.flatten(1).cpu(), scheme)
        return Int8Layer(layer, rows, bias, quantizer.qparams())
    if weight.ndim > 2 or scheme.format.bits > 8 or weight.dtype == torch.float64:
        return None
    linear = nn.Linear(1, 1, bias is not None, device="meta")
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None:
            setattr(linear, name, nn.Parameter(tensor.cpu()))
    result = QuantizedLinear(linear, scheme, None).to(layer.weight.dtype)
    result.input_quantizer = copy.deepcopy(quantizer)
    return result


def _is_int8(scheme: Scheme, axes: tuple[int | None, ...]) -> bool:
    """Whether the int8 layers take its codes, if they allow a scale for each index of `axes`."""
    recipe = recipe_of(scheme)
    is_byte = isinstance(scheme.format, Int) and scheme.format.bits <= 8
    has_whole_zeros = recipe.choose.zero_dtype is None or recipe.choose.zero_dtype.kind == "i"
    return is_byte and has_whole_zeros and scheme.block is None and scheme.axis in axes
