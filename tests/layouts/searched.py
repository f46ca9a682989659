"""What the tests of searches share."""

import gguf
import numpy as np

PARTED = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"]
#: These always search. The others do so if they are given importance.
ALWAYS = [*PARTED, "iq4_nl"]
SEARCHED = [*ALWAYS, "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
#: The distance between two levels, at most, as a part of the range that a block covers.
STEPS = {
    **{"q2_k": 1 / 3, "q3_k": 1 / 7, "q4_k": 1 / 15, "q5_k": 1 / 31, "q6_k": 1 / 63},
    **{"q4_0": 1 / 15, "q4_1": 1 / 15, "q5_0": 1 / 31, "q5_1": 1 / 31, "q8_0": 1 / 254},
    **{"iq4_nl": 24 / 240, "iq4_xs": 24 / 240},
}


def kind_of(layout):
    return gguf.GGMLQuantizationType[layout.upper()]


def read_by_gguf(data, layout):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(data, kind_of(layout))


def any_bytes(layout, rows):
    """Two blocks in each row. A cleared bit keeps each float16 field finite."""
    size = gguf.GGML_QUANT_SIZES[kind_of(layout)][1]
    data = np.random.default_rng(0).integers(0, 256, (rows, 2, size), np.uint8)
    halves = {"q2_k": [-1, -3], "q3_k": [-1], "q6_k": [-1], "q4_k": [1, 3], "q5_k": [1, 3]}
    data[..., halves.get(layout, [1])] &= 0xBF
    return data.reshape(rows, -1)


def weights_and_importance(rows, columns):
    """With heavy tails, as a model's have. They come from integers, so all CPUs agree on them."""
    rng = np.random.default_rng(0)
    bell = rng.integers(-1000, 1001, (4, rows, columns)).sum(0)
    x = bell / rng.integers(20_000, 90_000, (rows, columns))
    return x.astype(np.float32), (100 / rng.integers(1, 100, columns) ** 2).astype(np.float32)


def assert_near(values, x, layout):
    """In each row, the typical error is less than rounding across the row's range would give."""
    reach = 2 * np.abs(x).max(-1).astype(np.float64)
    error = np.sqrt(np.mean((values.astype(np.float64) - x) ** 2, -1))
    # No scale is finer than the smallest float16.
    assert (error <= reach * STEPS[layout] / 2 + 2.0**-24 * 24).all()
