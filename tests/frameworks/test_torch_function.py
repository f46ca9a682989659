"""`nbquant.torch.fake_quantize` and the operators under it."""

import numpy as np
import pytest

import nbquant as nq

torch = pytest.importorskip("torch")
nqt = pytest.importorskip("nbquant.torch")

from nbquant.torch._functional import operands_of, seed_tensor  # noqa: E402

SCALE, ZERO = torch.tensor([0.1, 0.02, 0.3]), torch.tensor([3, 0, 15], dtype=torch.int32)
PER_CHANNEL = nq.QParams("uint4", SCALE, ZERO, axis=1, arithmetic="reciprocal")
STOCHASTIC = nq.QParams("int4", 0.2, rounding="stochastic")
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x.transpose(0, 3)[::2],
    "expanded": lambda x: x[:1, :, :, :1].expand(x.shape),
}


def sample(seed=0):
    return torch.randn(4, 3, 5, 6, generator=torch.Generator().manual_seed(seed))


def value_and_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    dy = torch.linspace(1, 2, y.numel()).reshape(y.shape).to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, x, dy)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def torch_per_channel(x):
    return torch.fake_quantize_per_channel_affine(x, SCALE, ZERO, 1, 0, 15)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_value_and_gradient_are_torchs(layout):
    x = LAYOUTS[layout](sample())
    expected = value_and_gradient(torch_per_channel, x)
    assert 0 < expected[1].count_nonzero() < x.numel()
    assert_equal(value_and_gradient(lambda x: nqt.fake_quantize(x, PER_CHANNEL), x), expected)
    assert_equal(nqt.fake_quantize(x, PER_CHANNEL), expected[0])


def test_a_masked_gradient_is_zero_and_can_be_differentiated_again():
    x = torch.tensor([0.26, 100.0], requires_grad=True)
    y = nqt.fake_quantize(x, nq.QParams("int4", 0.25))
    (dx,) = torch.autograd.grad(y, x, torch.tensor([2.0, torch.inf]), retain_graph=True)
    assert dx.tolist() == [2, 0]
    (dx,) = torch.autograd.grad((y**2).sum(), x, create_graph=True)
    assert (dx.tolist(), torch.autograd.grad(dx.sum(), x)[0].tolist()) == ([0.5, 0], [2, 0])


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("fake_quantize", "contiguous"),
        ("fake_quantize", "strided"),
        ("fake_quantize_with_mask", "channels last"),
        ("fake_quantize_with_mask", "expanded"),
    ],
)
def test_opcheck(name, layout):
    x = LAYOUTS[layout](sample()).requires_grad_()
    scale, *rest = operands_of(PER_CHANNEL)
    scale = scale.clone().requires_grad_(name == "fake_quantize")
    results = torch.library.opcheck(getattr(torch.ops.nbquant, name), (x, scale, *rest, None))
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_of_the_backward_operators():
    dy, x = LAYOUTS["expanded"](sample(1)), LAYOUTS["channels last"](sample())
    operands = *operands_of(STOCHASTIC), seed_tensor("stochastic", 5)
    for results in (
        torch.library.opcheck(torch.ops.nbquant.learnable_backward, (dy, x, *operands)),
        torch.library.opcheck(torch.ops.nbquant.apply_mask, (dy.requires_grad_(), x > 0)),
    ):
        assert set(results.values()) == {"SUCCESS"}


def test_operators_refuse_qparams_that_a_kernel_would_overrun():
    scale, zero, _, settings = operands_of(PER_CHANNEL)
    with pytest.raises(ValueError, match=r"zero_point must have shape \(3,\)"):
        torch.ops.nbquant.fake_quantize(sample(), scale, zero[:1], None, settings, None)
    with pytest.raises(TypeError, match="scale must be an array of float32"):
        torch.ops.nbquant.fake_quantize(sample(), scale.half(), zero, None, settings, None)


def test_inductor_compiles_a_full_graph():
    x = LAYOUTS["channels last"](sample())
    compiled = torch.compile(lambda x: nqt.fake_quantize(x, PER_CHANNEL), fullgraph=True)
    assert_equal(value_and_gradient(compiled, x), value_and_gradient(torch_per_channel, x))


def test_new_scales_need_no_new_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(
        lambda x, qp: nqt.fake_quantize(x, qp), backend=backend, fullgraph=True
    )
    x = sample()
    all_qparams = [nq.QParams("int4", 0.1), nq.QParams("int4", torch.tensor(0.3))]
    for qp in [*all_qparams, nq.QParams("int8", 0.01)]:
        assert_equal(compiled(x, qp), nq.fake_quantize(x, qp))
    assert len(graphs) == 2
    assert not all_qparams[0].scale.flags.writeable


def test_autocast_changes_neither_the_dtype_nor_the_scale():
    qp, layer = nq.QParams("int8", 0.0123), torch.nn.Linear(6, 6)
    with torch.autocast("cpu", torch.bfloat16):
        weight = nqt.fake_quantize(layer.weight, qp)
        hidden = torch.nn.functional.linear(sample(), weight)
        y = nqt.fake_quantize(hidden, qp)
    y.sum().backward()
    assert (weight.dtype, y.dtype) == (torch.float32, torch.bfloat16)
    scale = torch.tensor(0.0123)
    assert_equal(y, ((hidden.float() / scale).round().clamp(-128, 127) * scale).bfloat16())
    assert layer.weight.grad.dtype == torch.float32
    assert layer.weight.grad.any()


@pytest.mark.parametrize("compiled", [False, True])
def test_stochastic_rounding_follows_the_seed_or_torchs_generator(compiled):
    def function(x, seed=None):
        return nqt.fake_quantize(x, STOCHASTIC, seed=seed)

    function = (
        torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    )
    x = sample()
    for seed in (7, 2**64 - 1):
        expected = nq.fake_quantize(x.numpy(), STOCHASTIC, seed=seed)
        np.testing.assert_array_equal(function(x, seed), expected)
    torch.manual_seed(0)
    first, second = function(x), function(x)
    torch.manual_seed(0)
    assert_equal(function(x), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(3), STOCHASTIC), "x must be a Tensor"),
        ((torch.ones(3, dtype=torch.int8), STOCHASTIC), "x must be a tensor of float16"),
        ((torch.ones(3), nq.nf4), "qp must be a QParams or a Scheme"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(TypeError, match=message):
        nqt.fake_quantize(*arguments)
