"""Fuses a bias, an activation and quantization into one parallel loop.

The activations are never stored as floats: each is quantized while it is still in a register.
"""

import numpy as np
from numba import njit, prange

import nbquant as nq

f = nq.scalar_functions("uint8")


@njit
def hard_swish(x: np.float32) -> np.float32:
    # A plain 3.0 would make Numba compute in float64.
    gate = min(max(x + np.float32(3), np.float32(0)), np.float32(6))
    return x * gate / np.float32(6)


@njit(parallel=True)
def activation_codes(x: np.ndarray, bias: np.ndarray, scale: float, zero_point: int) -> np.ndarray:
    codes = np.empty(x.shape, np.uint8)
    for row in prange(x.shape[0]):
        for column in range(x.shape[1]):
            activation = hard_swish(x[row, column] + bias[column])
            codes[row, column] = f.quantize(activation, scale, zero_point)
    return codes


def main() -> None:
    rng = np.random.default_rng(0)
    x, bias = rng.standard_normal((512, 1024), np.float32), rng.standard_normal(1024, np.float32)

    biased = x + bias
    activations = biased * np.clip(biased + 3, 0, 6) / 6
    qp = nq.choose_qparams(activations, nq.Scheme("uint8"))

    codes = activation_codes(x, bias, float(qp.scale), int(qp.zero_point))
    np.testing.assert_array_equal(codes, nq.quantize(activations, qp))
    print(f"{codes.size} codes from one loop, the same as nq.quantize gives")


if __name__ == "__main__":
    main()
