"""The float model that `compress` starts from."""

from pathlib import Path
from typing import Any

from nbquant.checkpoint._config import MARK_OF_EXPERTS
from nbquant.checkpoint._decoding import decoded_tensors
from nbquant.checkpoint._encodings import QUANTIZATION_KEYS, quantization_entries
from nbquant.checkpoint._source import Model
from nbquant.checkpoint._tensor import Tensor

_QUANTIZED_ENDINGS = (".weight_packed", ".weight_scale", ".weight_scale_inv", ".qweight")


def float_model(
    model: Model, config: dict[str, Any], path: Path
) -> tuple[list[Tensor], dict[str, Any]]:
    """The tensors and the config. Refuses a quantized model, but for FP8 in tiles.

    Some models are published in no other form, and that one loses little.
    """
    found = quantization_entries(config)
    for key, settings in found:
        if not _is_in_fp8_tiles(settings):
            raise ValueError(f"the model is already quantized: {path} has a {key}")
    tensors = decoded_tensors(model, config) if found else model.tensors
    for tensor in tensors:
        is_narrow_float = tensor.dtype.startswith(("F4", "F6", "F8"))
        is_coded_weight = tensor.name.endswith(".weight") and not tensor.is_float
        if is_narrow_float or is_coded_weight or tensor.name.endswith(_QUANTIZED_ENDINGS):
            raise already_quantized(tensor)
    return tensors, _without_quantization(config) if found else config


def already_quantized(tensor: Tensor) -> ValueError:
    return ValueError(f"the model is already quantized: it has {tensor.name} ({tensor.dtype})")


def _is_in_fp8_tiles(settings: Any) -> bool:
    match settings:
        case {"quant_method": "fp8", "weight_block_size": [_, _]}:
            return True
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            used = [group for group in groups.values() if not _is_for_no_module(group)]
            return bool(used) and all(map(_is_group_in_fp8_tiles, used))
    return False


def _is_for_no_module(group: Any) -> bool:
    return isinstance(group, dict) and group.get("targets") == [MARK_OF_EXPERTS]


def _is_group_in_fp8_tiles(group: Any) -> bool:
    match group:
        case {"weights": {"type": "float", "num_bits": 8, "strategy": "block"}}:
            return True
    return False


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if key not in QUANTIZATION_KEYS}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _without_quantization(config["text_config"])
    return config
