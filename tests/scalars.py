"""The cases and checks that the scalar functions share on every device."""

import numpy as np

import nbquant as nq
from tests import oracle
from tests.support import EDGE_VALUES, assert_same, random_qparams, tie_heavy

SIZE = 1024
_CUBES = np.linspace(-2, 3, 200) ** 3
#: A format, the dtype of `x`, the kind of zero point, and options.
CASES = [
    (nq.int8, "float32", "int", {}),
    (nq.float8_e4m3fn, "float32", "none", {}),
    (nq.nf4, "float32", "none", {}),
    (nq.uint8, "float32", "float", {"arithmetic": "reciprocal_add"}),
    (nq.int4, "float64", "float", {"rounding": "nearest_away"}),
    (nq.uint16, "float32", "int", {"arithmetic": "reciprocal_fma"}),
    (nq.Int(32, signed=False), "float32", "int", {"rounding": "nearest_up"}),
    (nq.Int(1), "float32", "none", {"rounding": "ceil"}),
    (nq.Int.between(-5, 90), "float32", "int", {"arithmetic": "reciprocal"}),
    (nq.float8_e5m2, "float64", "float", {"saturate": False, "rounding": "toward_zero"}),
    (nq.float8_e4m3fnuz, "float32", "int", {"saturate": False}),
    (nq.float4_e2m1fn, "float32", "none", {"rounding": "floor"}),
    (nq.Float(4, 3, bias=9), "float32", "none", {}),
    (nq.Float(8, 7), "float32", "none", {}),
    (nq.Codebook([-1, 2]), "float32", "int", {"rounding": "floor"}),
    (nq.Codebook(_CUBES[::8]), "float32", "none", {"rounding": "toward_zero"}),
    (nq.Codebook(_CUBES), "float64", "float", {"rounding": "nearest_away"}),
]


def case_name(case):
    format, dtype, zero, options = case
    name = f"codebook{len(format.values)}" if isinstance(format, nq.Codebook) else format.name
    return "-".join([name, dtype, zero, *map(str, options.values())])


class Trial:
    """A scale for each element, and `operands` for a kernel that fills the last four of them."""

    @oracle.quietly
    def __init__(self, format, dtype, zero, options):
        self.functions = nq.scalar_functions(format, **options)
        qp = random_qparams(format, (SIZE,), zero, axis=0, **options)
        scale, zero_point = qp.scale.copy(), qp.zero_point.copy()
        zero_point[:64] = 0
        # These make subnormal inputs and results.
        scale[32:96] *= 2.0**-120 if qp.arithmetic != "divide" else 2.0**-135
        self.qp = nq.QParams(format, scale, zero_point, axis=0, **options)
        self.x = tie_heavy(self.qp, (SIZE,), dtype)
        self.x[: len(EDGE_VALUES) + 1] = [*EDGE_VALUES, -np.nan]
        bits = f"u{format.dtype.itemsize}" if isinstance(format, nq.Float) else format.dtype
        self.results = [np.zeros(SIZE, kind) for kind in (bits, dtype, bool, "float32")]
        # Wider than `QParams` keeps them, and not quite the same.
        wide_zero = zero_point * np.float64(1 + 1e-9) if zero == "float" else zero_point.astype(int)
        self.operands = (self.x, scale * np.float64(1 + 1e-9), wide_zero, *self.results)

    def check_with_the_oracle(self):
        codes, faked, inside, values = self.results
        level, expected_inside = oracle.rounded(self.x, self.qp)
        format = self.qp.format
        assert_same(oracle.levels_of(codes.view(format.dtype), format), level)
        assert_same(faked, oracle.fake_quantize(self.x, self.qp))
        assert_same(inside, expected_inside)
        assert_same(values, oracle.values_of(level, self.qp, "float32"))

    def check_with_the_array_functions(self):
        codes, faked, inside, values = self.results
        assert codes.tobytes() == nq.quantize(self.x, self.qp).tobytes()
        assert_same(faked, nq.fake_quantize(self.x, self.qp))
        assert_same(inside, nq.gradient_mask(self.x, self.qp))
        assert_same(values, nq.dequantize(codes, self.qp))


def loop_over(f, has_zero=True):
    def loop(x, scale, zero, codes, faked, inside, values):
        for i in range(x.size):
            codes[i] = f.quantize(x[i], scale[i], zero[i])
            faked[i] = f.fake_quantize(x[i], scale[i], zero[i])
            inside[i] = f.in_range(x[i], scale[i], zero[i])
            values[i] = f.dequantize(codes[i], scale[i], zero[i])

    def loop_without_zero(x, scale, zero, codes, faked, inside, values):
        for i in range(x.size):
            codes[i] = f.quantize(x[i], scale[i])
            faked[i] = f.fake_quantize(x[i], scale[i])
            inside[i] = f.in_range(x[i], scale[i])
            values[i] = f.dequantize(codes[i], scale[i])

    return loop if has_zero else loop_without_zero
