"""ggml's types of tensors, by their names in lower case."""

import math

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

#: The types that NumPy has too.
DTYPES = {
    **{"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
OF_DTYPE = {dtype: name for name, dtype in DTYPES.items()}
BY_ID = {int(member): member.name.lower() for member in GGMLQuantizationType}

FLOAT_TYPES = ("f16", "bf16", "f32")
#: These are searched only if they are given an importance.
ROUNDED_TYPES = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0")


def type_id(name: str) -> GGMLQuantizationType:
    return GGMLQuantizationType[name.upper()]


def fits(name: str, shape: tuple[int, ...]) -> bool:
    """Whether rows divide into blocks."""
    return (shape[-1] if shape else 1) % GGML_QUANT_SIZES[type_id(name)][0] == 0


def byte_count(name: str, shape: tuple[int, ...]) -> int:
    block, block_bytes = GGML_QUANT_SIZES[type_id(name)]
    return math.prod(shape) // block * block_bytes
