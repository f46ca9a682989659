"""Made saved_version_4.safetensors, which every release must open. Never write it again."""

from pathlib import Path

import numpy as np

import nbquant as nq
from tests.data.make_pickles import layers


def packed_layers():
    w = (np.arange(3 * 63, dtype=np.float32).reshape(3, 63) * 37 % 101 - 40) / 8
    weight = nq.quantize_dynamic(w, nq.Scheme("int4", block=32, scale_format="float16"))
    return {
        "packed": nq.nn.PackedLinear(weight, [1.0, -2.0, 0.5], activations="int8"),
        "in a layout": nq.nn.PackedLinear((nq.encode(w, "rowwise4"), "rowwise4", 63)),
    }


if __name__ == "__main__":
    nq.save(Path(__file__).with_name("saved_version_4.safetensors"), layers() | packed_layers())
