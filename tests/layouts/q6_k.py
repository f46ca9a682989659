"""A K-quant in one file, to hold the records and the item traversal to a format that ggml owns."""

import numpy as np

from nbquant._base.dtypes import BOOL, FLOAT16, FLOAT32, INT8, INT32
from nbquant._lanes import clamp, isfinite, maximum, rint, static, where
from nbquant._lanes.control import loop
from nbquant._lanes.halves import round_to
from nbquant._layouts.encoders import Fit, Search
from nbquant._layouts.layout import Layout
from nbquant._layouts.record import Codes, Numbers


@static
class Q6K(Layout):
    block = 256

    @property
    def record(self):
        return {
            "low": Codes(4, run=64),
            "high": Codes(2, run=32, shift=4),
            "scales": Numbers(INT8, 16),
            "unit": FLOAT16,
        }

    def value(self, code, header, index):
        scale = header.unit * header.scales.load(index >> 4).to(FLOAT32)
        return scale * (code.to(FLOAT32) - 32)


@static
class PeakSearch(Search):
    """Each 16 values get the scale that fits their largest magnitude."""

    def fit(self, items, x):
        peaks, largest = items.scratch(FLOAT32, 16), items.variable(0, FLOAT32)
        finite = items.variable(True, BOOL)
        for part in loop(0, 16):
            peaks[part] = 0
            for i in loop(part * 16, part * 16 + 16):
                peaks[part] = maximum(abs(x[i]), peaks[part])
                finite.set(finite.get() & isfinite(x[i]))
            largest.set(maximum(peaks[part], largest.get()))
        unit = round_to(FLOAT16, largest.get() / (31 * 127))
        scales, codes = items.scratch(INT32, 16), items.scratch(INT32, 256)
        for part in loop(0, 16):
            scales[part] = rint(clamp(peaks[part] / (unit * 31), 0, 127))
            scale = unit * scales[part].to(FLOAT32)
            for i in loop(part * 16, part * 16 + 16):
                codes[i] = where(scale == 0, 0.0, rint(clamp(x[i] / scale, -32, 31))) + 32
        return Fit({"scales": scales, "unit": unit}, codes, finite.get() & isfinite(unit))


ENCODER = PeakSearch(Q6K())


def numpy_values(x):
    """What the bytes of `PeakSearch` stand for."""
    parts = x.reshape(-1, 16, 16)
    peaks = np.abs(parts).max(2, keepdims=True)
    unit = (peaks.max(1, keepdims=True) / (31 * 127)).astype(FLOAT16).astype(FLOAT32)
    with np.errstate(all="ignore"):
        scale = unit * np.rint(np.nan_to_num(peaks / (unit * 31)).clip(0, 127))
        codes = np.where(scale == 0, 0, np.rint((parts / scale).clip(-32, 31)))
    return (scale * codes).reshape(x.shape)
