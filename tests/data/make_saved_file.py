"""Made the saved_version_1 files, which every release must open. Never write them again."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np

import nbquant as nq


def version_1_values():
    state = {"min": np.float32([-1, np.inf]), "max": np.float32([2, -np.inf])}
    state["nonfinite"] = np.int64([0, 3])
    counts = {"histogram": np.int64([[1, 0, 2, 5], [0, 0, 0, 0]]) << 16}
    scheme = nq.Scheme("uint8", axis=0, reduce_range=True)
    fp8_scales = np.array([[0.5, 448]], ml_dtypes.float8_e4m3fn)
    return {
        "array": np.arange(6, dtype=np.float32).reshape(2, 3),
        "fp8 array": np.array([1.5, -448, np.nan], ml_dtypes.float8_e4m3fn),
        "weight": nq.Quantized(
            np.int8([[-8, 7], [0, 1]]), nq.QParams("int4", [0.5, 0.1], [-1, 3], axis=0)
        ),
        "tensor": nq.QParams(nq.Int.between(-3, 100), 0.3, 1.5, arithmetic="reciprocal_fma"),
        "wide": nq.QParams("uint32", 2.0, 2**32 - 1, rounding="stochastic"),
        "tile": nq.QParams(nq.Float(3, 2, bias=1), [[1.0, 2.0]], block=(None, 8), saturate=False),
        "codebook": nq.QParams(nq.Codebook([-0.1, 0.7, 3]), [[1.0], [2.0]], axis=0, block=4),
        "mx": nq.QParams.from_stored("float4_e2m1fn", np.uint8([[0, 127, 254, 255]]), block=32),
        "two-level": nq.QParams.from_stored(
            "float4_e2m1fn", fp8_scales, tensor_scale=0.01, block=16, arithmetic="reciprocal"
        ),
        "scheme": nq.NVFP4.replace(block=(16, 16), clip_search=4),
        "unused": nq.MinMaxObserver(nq.MXINT8),
        "min-max": nq.MinMaxObserver(scheme).load_state_dict(state),
        "average": nq.MovingAverageObserver(scheme, 0.25).load_state_dict(state),
        "histogram": nq.HistogramObserver(scheme, 4, "percentile", percentile=99).load_state_dict(
            state | counts
        ),
    }


if __name__ == "__main__":
    nq.save(Path(__file__).with_name("saved_version_1.safetensors"), version_1_values())
    Path(__file__).with_name("saved_version_1.pickle").write_bytes(pickle.dumps(version_1_values()))
