"""Reads 8-bit floats from safetensors files, which that library cannot give to NumPy."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

from nbquant.checkpoint._source import Model
from nbquant.checkpoint._tensor import Tensor

FLOAT8 = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def readable_tensors(model: Model) -> list[Tensor]:
    """The model's tensors, with a `read` that also works for those of a type in `FLOAT8`."""
    if not any(tensor.dtype in FLOAT8 for tensor in model.tensors):
        return model.tensors
    places = {name: (f, start) for f in model.weight_files for name, start in _starts(f).items()}
    return [
        replace(t, read=functools.partial(_read, t, *places[t.name])) if t.dtype in FLOAT8 else t
        for t in model.tensors
    ]


def _starts(path: Path) -> dict[str, int]:
    """Where each tensor begins. Opening the model has checked the header."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}


def _read(tensor: Tensor, path: Path, start: int) -> np.ndarray:
    data = np.fromfile(path, np.uint8, tensor.size, offset=start)
    if data.size < tensor.size:
        raise ValueError(f"cannot read {tensor.name} from {path}: the file is truncated")
    return data.view(FLOAT8[tensor.dtype]).reshape(tensor.shape)
