"""Made saved_version_2.safetensors, which every release must open. Never write it again."""

from pathlib import Path

import ml_dtypes
import numpy as np

import nbquant as nq


def version_2_values():
    """As they are before they are packed."""
    fp8_scales = np.array([[0.5, 448]], ml_dtypes.float8_e4m3fn)
    values = {
        "odd": (np.int8([[-8, 7, 1], [0, -1, 2]]), nq.QParams("int4", [0.5, 2], [-1, 3], axis=0)),
        "three bits": (np.uint8([7, 0, 5, 2]), nq.QParams("uint3", [1, 2], block=3)),
        "two-level": (
            np.array([[-6, 0.5, -0.0]], ml_dtypes.float4_e2m1fn),
            nq.QParams.from_stored("float4_e2m1fn", fp8_scales, tensor_scale=0.25, block=2),
        ),
        "codebook": (np.uint8([2, 0, 1]), nq.QParams(nq.Codebook([-0.1, 0.7, 3]), 2)),
        "0-d": (np.array(-2, np.int8), nq.QParams("int2", 0.5)),
        "empty": (np.zeros((2, 0), np.uint8), nq.QParams("nf4", 1)),
        "wide": (np.int16([-2048, 2047]), nq.QParams("int12", 0.125)),
    }
    return {name: nq.Quantized(*pair) for name, pair in values.items()}


if __name__ == "__main__":
    packed = {name: value.pack() for name, value in version_2_values().items()}
    nq.save(Path(__file__).with_name("saved_version_2.safetensors"), packed)
