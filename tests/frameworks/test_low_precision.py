"""`fake_quantize` with a scheme, and `quantize_gradient`, in torch and in JAX."""

import pickle

import numpy as np
import pytest

import nbquant as nq
from tests import oracle
from tests.support import assert_same, normal

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")

X, DY = normal((3, 4, 64)), normal((3, 4, 64), seed=1)
SCHEMES = {"MXFP8": nq.MXFP8, "NVFP4": nq.NVFP4, "rows": nq.Scheme("int4", axis=0)}


def expected(x, scheme):
    """The values and the mask. The oracle's scales, in the place of the whole of each."""
    options = {"axis": scheme.axis, "block": scheme.block, "arithmetic": scheme.arithmetic}
    qp = nq.choose_qparams(x, scheme)
    assert_same(qp.scale, oracle.choose(x, scheme)[0])
    assert {name: getattr(qp, name) for name in options} == options
    return oracle.fake_quantize(x, qp), nq.gradient_mask(x, qp)


def in_torch(function, how):
    """Gives the value and the gradient for each of a batch of examples."""

    def both(x, dy):
        y, pull_back = torch.func.vjp(function, x)
        return y, pull_back(dy)[0]

    def by_autograd(x, dy):
        y = call(x := x.clone().requires_grad_())
        return y.detach(), torch.autograd.grad(y, x, dy)[0]

    torch.compiler.reset()
    call = (
        torch.compile(function, backend="aot_eager", fullgraph=True)
        if how == "compiled"
        else function
    )
    x, dy = torch.from_numpy(X), torch.from_numpy(DY)
    if "vmap" in how:
        batched = torch.vmap(both)
        return (
            torch.compile(batched, backend="aot_eager", fullgraph=True)
            if "compiled" in how
            else batched
        )(x, dy)
    return map(torch.stack, zip(*map(by_autograd, x, dy), strict=True))


def in_jax(function, how):
    def both(x, dy):
        y, pull_back = jax.vjp(function, x)
        return y, pull_back(dy)[0]

    call = jax.vmap(both) if "vmap" in how else both
    call = jax.jit(call) if "compiled" in how else call
    return call(X, DY) if "vmap" in how else zip(*map(call, X, DY), strict=True)


EACH_WAY = pytest.mark.parametrize("how", ["eager", "compiled", "vmap", "compiled vmap"])
EACH_LIBRARY = pytest.mark.parametrize(("library", "run"), [("torch", in_torch), ("jax", in_jax)])


@EACH_LIBRARY
@EACH_WAY
@pytest.mark.parametrize("clips", [None, True])
@pytest.mark.parametrize("name", SCHEMES)
def test_each_example_gets_its_own_scales(name, clips, how, library, run):
    scheme, function = pickle.loads(pickle.dumps(SCHEMES[name])), getattr(nq, library).fake_quantize
    y, dx = map(np.asarray, run(lambda x: function(x, scheme, clip_gradient=clips), how))
    values, mask = map(np.stack, zip(*(expected(x, scheme) for x in X), strict=True))
    assert_same(y, values)
    assert_same(dx, np.where(mask, DY, 0) if clips else DY)
    assert name != "MXFP8" or not mask.all()


@EACH_LIBRARY
@EACH_WAY
def test_a_gradient_has_a_scheme_of_its_own(how, library, run):
    module = getattr(nq, library)
    function = lambda x: module.quantize_gradient(module.fake_quantize(x, nq.MXFP8), nq.NVFP4)  # noqa: E731
    y, dx = map(np.asarray, run(function, how))
    assert_same(y, expected(X, nq.MXFP8)[0])
    assert_same(dx, np.stack([expected(dy, nq.NVFP4)[0] for dy in DY]))


@EACH_LIBRARY
def test_qparams_can_pass_the_whole_gradient_too(library, run):
    qp, function = nq.QParams("int4", 0.1), getattr(nq, library).fake_quantize
    y, dx = map(np.asarray, run(lambda x: function(x, qp, clip_gradient=False), "vmap"))
    assert_same(y, oracle.fake_quantize(X, qp))
    assert_same(dx, DY)


@EACH_LIBRARY
def test_a_seed_decides_the_noise_of_a_gradient(library, run):
    scheme, function = (
        nq.NVFP4.replace(rounding="stochastic"),
        getattr(nq, library).quantize_gradient,
    )
    _, dx = map(np.asarray, run(lambda x: function(x, scheme, seed=7), "compiled"))
    assert_same(dx, np.stack([nq.fake_quantize_dynamic(dy, scheme, seed=7) for dy in DY]))


def test_without_a_seed_each_compiled_step_has_new_noise():
    scheme = nq.NVFP4.replace(rounding="stochastic")
    _, dx = in_torch(lambda x: nq.torch.quantize_gradient(x, scheme), "compiled")
    _, other = in_torch(lambda x: nq.torch.quantize_gradient(x, scheme), "compiled")
    assert not torch.equal(dx, other)


def test_forward_mode_and_in_place_changes():
    x, tangent = torch.from_numpy(X), torch.from_numpy(DY)
    for function in nq.torch.fake_quantize, nq.torch.quantize_gradient:
        _, doubled = torch.func.jvp(lambda x, f=function: f(x, nq.MXFP8).mul_(2), (x,), (tangent,))
        assert_same(doubled.numpy(), 2 * normal((3, 4, 64), seed=1))
    assert_same(
        np.asarray(jax.jvp(lambda x: nq.jax.fake_quantize(x, nq.MXFP8), (X,), (DY,))[1]), DY
    )


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_bad_arguments(library):
    module, x = getattr(nq, library), torch.ones(3) if library == "torch" else np.ones(3, "f4")
    with pytest.raises(TypeError, match="scheme must be a Scheme"):
        module.quantize_gradient(x, nq.QParams("int8", 1.0))
    with pytest.raises(TypeError, match="clip_gradient must be True or False"):
        module.fake_quantize(x, nq.MXFP8, clip_gradient="no")
    for function in module.fake_quantize, module.quantize_gradient:
        with pytest.raises(ValueError, match="axis 1 does not exist"):
            function(x, nq.Scheme("int8", axis=1))
