"""The row-wise embedding tables of Caffe2 and PyTorch: a row's codes, then its scale and bias."""

from nbquant._arithmetic.statistics import to_float
from nbquant._base.dtypes import FLOAT16, FLOAT32, INT32, UINT8
from nbquant._lanes import Lanes, fma, isfinite, minimum, rint, saturate, static, where
from nbquant._lanes.halves import round_to
from nbquant._layouts.encoders import Choice, OnePass
from nbquant._layouts.layout import Header, Layout
from nbquant._layouts.record import Codes, Record


@static
class Rowwise(Layout):
    bits: int

    @property
    def record(self) -> Record:
        number = FLOAT32 if self.bits == 8 else FLOAT16
        return {"codes": Codes(self.bits), "scale": number, "bias": number}

    def value(self, code: Lanes, header: Header, index: Lanes) -> Lanes:
        return fma(code.to(FLOAT32), header.scale, header.bias)

    def accumulate(
        self, total: Lanes, weight: Lanes, code: Lanes, header: Header, index: Lanes
    ) -> Lanes:
        """In the order of FBGEMM, whose sums these equal."""
        return fma(code.to(FLOAT32), weight * header.scale, total + weight * header.bias)


def _range(lo: Lanes, hi: Lanes) -> tuple[Lanes, Lanes]:
    """The extremes, from their keys. Zeros are +0, and so are the extremes of an empty row."""
    return where(lo > hi, 0.0, to_float(lo) + 0.0), where(lo > hi, 0.0, to_float(hi) + 0.0)


class _Encoder(OnePass):
    def code(self, x: Lanes, bias: Lanes, inverse: Lanes) -> Lanes:
        # A float16 bias is within 16 of the lowest value, so even the smallest scale fits int32.
        code = saturate(rint((x - bias) * inverse).to(INT32), UINT8)
        return minimum(code, (1 << self.layout.code_bits) - 1)


@static
class WideEncoder(_Encoder):
    def choose(self, *keys: Lanes) -> Choice:
        lo, hi = _range(*keys)
        extent = hi - lo
        header = {"scale": extent / 255, "bias": lo}
        return Choice(header, (lo, 255 / (extent + 1e-8)), isfinite(extent))


@static
class NarrowEncoder(_Encoder):
    def choose(self, *keys: Lanes) -> Choice:
        lo, hi = _range(*keys)
        bias = round_to(FLOAT16, lo) + 0.0
        scale = round_to(FLOAT16, (hi - bias) / ((1 << self.layout.code_bits) - 1))
        scale = where(scale == 0, 1.0, scale)
        return Choice({"scale": scale, "bias": bias}, (bias, 1 / scale), isfinite(scale))
