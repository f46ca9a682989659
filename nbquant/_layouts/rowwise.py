"""The row-wise embedding tables of Caffe2 and PyTorch: a row's codes, then its scale and bias."""

from nbquant._arithmetic.statistics import to_float
from nbquant._base.dtypes import FLOAT16, FLOAT32, INT32
from nbquant._lanes import Lanes, clamp, fma, isfinite, rint, static, where
from nbquant._lanes.halves import round_to
from nbquant._layouts.layout import Choice, Layout


def _range(lo: Lanes, hi: Lanes) -> tuple[Lanes, Lanes]:
    """The extremes, from their keys. Zeros are +0, and so are the extremes of an empty row."""
    return where(lo > hi, 0.0, to_float(lo) + 0.0), where(lo > hi, 0.0, to_float(hi) + 0.0)


class _Rowwise(Layout):
    def code(self, x: Lanes, bias: Lanes, inverse: Lanes) -> Lanes:
        return rint(clamp((x - bias) * inverse, 0, (1 << self.bits) - 1)).to(INT32)

    def value(self, code: Lanes, scale: Lanes, bias: Lanes) -> Lanes:
        return fma(code.to(FLOAT32), scale, bias)

    def accumulate(self, total: Lanes, weight: Lanes, code: Lanes, *fields: Lanes) -> Lanes:
        """In the order of FBGEMM, whose sums these equal."""
        scale, bias = fields
        return fma(code.to(FLOAT32), weight * scale, total + weight * bias)


@static
class Rowwise8(_Rowwise):
    header = (FLOAT32, FLOAT32)

    def choose(self, *keys: Lanes) -> Choice:
        lo, hi = _range(*keys)
        extent = hi - lo
        return Choice((extent / 255, lo), (lo, 255 / (extent + 1e-8)), isfinite(extent))


@static
class RowwiseNarrow(_Rowwise):
    header = (FLOAT16, FLOAT16)

    def choose(self, *keys: Lanes) -> Choice:
        lo, hi = _range(*keys)
        bias = round_to(FLOAT16, lo) + 0.0
        scale = round_to(FLOAT16, (hi - bias) / ((1 << self.bits) - 1))
        scale = where(scale == 0, 1.0, scale)
        return Choice((scale, bias), (bias, 1 / scale), isfinite(scale))
