"""Shows a quantized checkpoint as the float model that it stands for, or refuses it."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from nbquant.checkpoint._coded_weight import CodedWeight
from nbquant.checkpoint._encodings import (
    Encoding,
    aimed_at,
    cannot_decode,
    encodings_in,
    quantization_settings,
)
from nbquant.checkpoint._families import named_dtype
from nbquant.checkpoint._float8 import readable_tensors
from nbquant.checkpoint._gpt_oss import with_decoded_stacks
from nbquant.checkpoint._source import Model
from nbquant.checkpoint._tensor import Tensor

#: What follows a weight's name, or its module's, in the parameters of quantized activations.
_ACTIVATION_PARAMETERS = (
    *("activation_scale", "input_scale", "input_zero_point", "input_global_scale"),
    *("output_scale", "output_zero_point", "output_global_scale"),
)
_CACHE_PARAMETER = re.compile(r"\.([qkv]|kv)_(scale|zero_point)$")
#: In safetensors' spelling and in NumPy's.
_INTEGERS = re.compile(r"([IU]|u?int)(8|16|32)$")
_NAMES_OF_CODES = (".weight", ".weight_packed", ".qweight", ".W_q", "_proj_blocks", ".codes")


def quantization_method(config: dict[str, Any]) -> str | None:
    """The `quant_method` of a model's config, such as "fp8", or None if it is not quantized."""
    settings = quantization_settings(config)
    return str(settings.get("quant_method")) if settings else None


def decoded_tensors(
    model: Model, config: dict[str, Any], is_ignored: Callable[[str], bool] = lambda name: False
) -> list[Tensor]:
    """The model's tensors in their order, with each quantized weight as one float tensor.

    That has the weight's plain name and the model's float type, and is decoded at each `read`.
    Scales, zero points and shapes are left out, those of activations too. A model that is not
    quantized keeps its tensors. `config` is empty for a source that has none.

    Raises `ValueError` for what cannot be decoded, from the headers and stored shapes alone.
    Only a damaged scale or zero point is found later, by `read`. Codes that nothing explains are
    passed on as they are if their name `is_ignored`.
    """
    settings = quantization_settings(config)
    if not settings:
        _refuse_codes(model.tensors, is_ignored, "no quantization_config comes with it")
        return model.tensors
    if settings.get("quant_method") == "mxfp4":
        tensors = with_decoded_stacks(model.tensors, _float_type(config, model.tensors))
        if len(tensors) < len(model.tensors):
            _refuse_codes(tensors, is_ignored, "it has no scales of its shape")
            return tensors
    encodings, tensors = encodings_in(settings), readable_tensors(model)
    weights = list(_coded_weights(tensors))
    hidden = {part.name for weight in weights for part in weight.parts}
    hidden.update(name for weight in weights for name in _activation_parameters(weight.name))
    hidden.update(_scales_of_tied_modules(tensors, weights))
    if settings.get("kv_cache_scheme"):
        hidden.update(tensor.name for tensor in tensors if _CACHE_PARAMETER.search(tensor.name))
    plain = {tensor.name: tensor for tensor in tensors if tensor.name not in hidden}
    _refuse_codes(plain.values(), is_ignored, "it has no scale")
    dtype = _float_type(config, list(plain.values()))
    shown = plain | {weight.codes.name: _as_floats(weight, encodings, dtype) for weight in weights}
    return [shown[tensor.name] for tensor in tensors if tensor.name in shown]


def _coded_weights(tensors: Sequence[Tensor]) -> Iterator[CodedWeight]:
    find = {tensor.name: tensor for tensor in tensors}.get
    for codes in tensors:
        name = codes.name.removesuffix("_packed")
        # Despite its name, `_scale_inv` multiplies the codes too.
        scales = [scale for end in ("_scale", "_scale_inv") if (scale := find(name + end))]
        if not scales or (codes.is_float and not name.endswith("weight")):
            continue
        if find(f"{name}_g_idx"):
            raise cannot_decode(f"the columns of {name} are reordered by activation (g_idx)")
        if len(scales) > 1 or (name != codes.name and find(name)):
            raise cannot_decode(f"{name} or its scale is stored twice, under two names")
        others = (find(name + end) for end in ("_zero_point", "_global_scale", "_shape"))
        yield CodedWeight(name, codes, scales[0], *others)


def _scales_of_tied_modules(tensors: Sequence[Tensor], weights: Sequence[CodedWeight]) -> list[str]:
    """A module that is tied to a quantized weight shares its codes, and stores only a scale."""
    kinds = {(weight.scale.dtype, weight.scale.shape) for weight in weights}
    return [
        tensor.name
        for tensor in tensors
        if tensor.name.endswith(".weight_scale") and (tensor.dtype, tensor.shape) in kinds
    ]


def _activation_parameters(weight: str) -> list[str]:
    prefix = weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"
    return [prefix + name for name in _ACTIVATION_PARAMETERS]


def _as_floats(weight: CodedWeight, encodings: Sequence[Encoding], dtype: str) -> Tensor:
    decode = functools.partial(weight.decode, _encoding_of(weight, encodings), dtype)
    return Tensor(weight.name, dtype, weight.shape, decode)


def _encoding_of(weight: CodedWeight, encodings: Sequence[Encoding]) -> Encoding:
    """Types and shapes decide, and targets only break a tie.

    Targets speak of the loaded model, whose classes and renamed modules no checkpoint records.
    """
    fitting = [fitted for encoding in encodings if (fitted := weight.fitted(encoding))]
    if len(set(fitting)) > 1:
        fitting = aimed_at(weight.name.removesuffix(".weight"), fitting)
    if len(set(fitting)) == 1:
        return fitting[0]
    parts = ", ".join(
        f"{p.name.rpartition('.')[2]} {p.dtype} {list(p.shape)}" for p in weight.parts
    )
    count = "more than one" if fitting else "none"
    raise cannot_decode(f"{weight.name} is stored as {parts}, which fits {count} of its schemes")


def _refuse_codes(
    tensors: Iterable[Tensor], is_ignored: Callable[[str], bool], reason: str
) -> None:
    """Leaving them out would pass the rest off as the whole model."""
    for tensor in (tensor for tensor in tensors if not is_ignored(tensor.name)):
        is_narrow_float = re.match(r"F[468](_|$)", tensor.dtype)
        is_matrix_of_integers = _INTEGERS.match(tensor.dtype) and len(tensor.shape) > 1
        if is_narrow_float or (is_matrix_of_integers and tensor.name.endswith(_NAMES_OF_CODES)):
            raise cannot_decode(f"{tensor.name} holds codes ({tensor.dtype}), and {reason}")


def _float_type(config: dict[str, Any], plain: Sequence[Tensor]) -> str:
    """What the config names, or else the type of the largest tensor that is not quantized."""
    if named := named_dtype(config):
        return named
    floats = [tensor for tensor in plain if tensor.is_float]
    return max(floats, key=lambda tensor: tensor.size).dtype if floats else "float32"
