"""The layers as `save` and `load` know them: by their constructors' arguments."""

from typing import Any

from nbquant.nn._layers import QConv2d, QLinear
from nbquant.nn._packed.layer import PackedLinear

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (PackedLinear, QConv2d, QLinear)}


def taken_apart(layer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments that hold arrays, and those that JSON can."""
    weight, options = layer.weight, layer._options()  # noqa: SLF001
    if type(weight) is tuple:
        weight, *options["decode"] = weight
    return {"weight": weight, "bias": layer.bias}, options


def put_together(kind: str, weight: Any, decode: Any = None, **arguments: Any) -> Any:
    return _KINDS[kind](weight if decode is None else (weight, *decode), **arguments)
