"""Data and assertions that many tests share."""

import ml_dtypes
import numpy as np

import nbquant as nq
from tests import oracle

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
REAL_DTYPES = ["float32", "float64", "float16", "bfloat16"]
ROUNDINGS = ["nearest_even", "nearest_away", "nearest_up", "toward_zero", "floor", "ceil"]
EDGE_VALUES = [0.0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 3e9, -3e9, 1e-40, -1e-40]


@oracle.quietly
def assert_same(actual, expected):
    """The same dtype, shape and bits, except that any NaN is as good as another."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual)[numbers], np.signbit(expected)[numbers])


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def on_host(qp, device):
    """Qparams that were chosen on the device, with NumPy arrays for the oracle."""
    names = ("axis", "block", "rounding", "arithmetic", "saturate")
    options = {name: getattr(qp, name) for name in names}
    if qp.tensor_scale is not None:
        options["tensor_scale"] = device.get(qp.tensor_scale)
    arrays = device.get(qp.stored_scale), device.get(qp.zero_point)
    return nq.QParams.from_stored(qp.format, *arrays, **options)


def levels(format):
    """The numbers of a format, in increasing order. Of a wide integer format, a sample."""
    if isinstance(format, nq.Codebook):
        return np.array(format.values)
    if isinstance(format, nq.Float):
        magnitudes = oracle.magnitudes(format)[:-1]
        return np.concatenate([-magnitudes[:0:-1], magnitudes])
    spots = np.linspace(format.min, format.max, 65).round()[:, None] + np.arange(-2, 3)
    return np.unique(np.clip(spots, format.min, format.max))


def boundaries(format):
    """Each number of a format, each point halfway between two, and the same one step beyond it."""
    table = levels(format)
    table = np.array([2 * table[0] - table[1], *table, 2 * table[-1] - table[-2]])
    return np.concatenate([table, (table[:-1] + table[1:]) / 2])


@oracle.quietly
def with_neighbours(values, dtype="float32"):
    values = values.astype(dtype)
    ends = np.array([-np.inf, np.inf], dtype)
    return np.concatenate([values, *(np.nextafter(values, end) for end in ends)])


def random_qparams(format, shape, zero="none", seed=0, **options):
    """`zero` is "none", "int" or "float"."""
    rng = np.random.default_rng(seed)
    shape = oracle.scale_shape(shape, options.get("axis"), options.get("block"))
    # Powers of two make exact ties, and other scales tell the arithmetics apart.
    scale = np.where(rng.random(shape) < 0.3, 0.25, rng.uniform(0.01, 2, shape))
    inside = rng.uniform(format.min, format.max, shape)
    zero_point = {"none": 0, "int": inside.astype(np.int64), "float": inside}[zero]
    return nq.QParams(format, scale, zero_point, **options)


@oracle.quietly
def tie_heavy(qp, shape, dtype="float32", seed=0, edges=EDGE_VALUES):
    """Half of the values are within two ulps of a rounding boundary, and a few are `edges`."""
    rng = np.random.default_rng(seed)
    scale, zero = (
        oracle.per_element(array, shape, qp.axis, qp.block) for array in (qp.scale, qp.zero_point)
    )
    spots = boundaries(qp.format)
    anywhere = rng.uniform(1.2 * spots.min(), 1.2 * spots.max(), shape)
    steps = np.where(rng.random(shape) < 0.5, rng.choice(spots, shape), anywhere)
    nudge = 1 + rng.integers(-2, 3, shape) * float(ml_dtypes.finfo(dtype).eps) / 2
    x = np.asarray((steps - zero) * scale * nudge)
    places = rng.permutation(x.size)[: min(len(edges), x.size // 4)]
    x.flat[places] = rng.permutation(edges)[: places.size]
    return x.astype(dtype)


def permuted(x, order):
    """The same values, dense in memory with the axes in `order` from slowest to fastest."""
    return np.asarray(x.transpose(order), order="C").transpose(np.argsort(order))


def strided(x, step=2):
    """The same values, with gaps along every axis. A negative step also reverses memory."""
    view = np.zeros([abs(step) * n for n in x.shape], x.dtype)[
        (*[np.s_[::step]] * x.ndim, Ellipsis)
    ]
    view[...] = x
    return view


def check_rounding(device, x, qp):
    """Codes, fake-quantized values and the mask are the oracle's. Returns the codes."""
    level, inside = oracle.rounded(x, qp)
    codes = nq.quantize(device.put(x), qp)
    assert device.get(codes).dtype == qp.format.dtype
    assert_same(oracle.levels_of(device.get(codes), qp.format), level)
    y, mask = nq.fake_quantize(device.put(x), qp, return_mask=True)
    assert_same(device.get(y), oracle.fake_quantize(x, qp))
    assert_same(device.get(mask), inside)
    assert_same(device.get(nq.fake_quantize(device.put(x), qp)), device.get(y))
    return codes


def check_chosen(device, qp, x, scheme):
    """`qp` is what the oracle chooses for `x`. Returns it on the host."""
    scale, zero_point = oracle.choose(x, scheme)
    assert_same(device.get(qp.scale), scale)
    assert device.get(qp.zero_point).dtype.kind == zero_point.dtype.kind
    np.testing.assert_array_equal(device.get(qp.zero_point), zero_point)
    return on_host(qp, device)


def check_gradients(device, dy, x, qp, grad_factor=1.0):
    """`dx` is exact, and each sum is within its rounding errors of the oracle's."""
    dx, *sums = nq.learnable_backward(device.put(dy), device.put(x), qp, grad_factor)
    assert_same(device.get(dx), np.where(oracle.rounded(x, qp)[1], dy, np.zeros_like(dy)))
    dtype = oracle.widened(x).dtype
    for total, terms in zip(sums, oracle.learnable_terms(dy, x, qp, grad_factor), strict=True):
        exact, size = (oracle.per_block(np.sum, t, qp.axis, qp.block) for t in (terms, abs(terms)))
        total = device.get(total)
        assert (total.dtype, total.shape) == (dtype, exact.shape)
        # The oracle's own terms are float64 differences of nearly equal numbers.
        assert (abs(total - exact) <= 16 * np.finfo(dtype).eps * size + 1e-12).all()


def to_torch(array):
    import torch

    bits = torch.from_numpy(np.array(array).view(f"i{array.dtype.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def from_torch(tensor):
    import torch

    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.numpy().view(str(tensor.dtype).removeprefix("torch."))
