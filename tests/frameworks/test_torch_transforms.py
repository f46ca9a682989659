"""Under each of torch's tracers and transforms, a call is right or is refused by name."""

import io

import numpy as np
import pytest

import nbquant as nq

torch = pytest.importorskip("torch")
nqt = pytest.importorskip("nbquant.torch")

from torch import func  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

QP = nq.QParams("int4", 0.25)
ROWS = nq.QParams("int4", [0.25, 0.5], axis=0)
X = torch.tensor([[0.3, 9.0, -0.6], [-7.0, 1.1, 2.6]])
OTHER = X.flip(0) * 0.7


def reference(x, scale=0.25):
    """The straight-through estimator in torch's own operators."""
    steps = (x / scale).detach().round()
    return steps.clamp(-8, 7) * scale + (x - x.detach()) * (steps == steps.clamp(-8, 7))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def observed():
    module = nqt.FakeQuantize(nq.MinMaxObserver(nq.Scheme("int4", "symmetric")))
    module(torch.tensor([-1.875, 1.875]))
    assert module.scale == 0.25
    return module.eval()


def learned():
    module = nqt.LearnableFakeQuantize(nq.Scheme("int4", "symmetric"), grad_factor=1)
    module(torch.tensor([-1.875, 1.875]))
    assert module.scale == 0.25
    return module


def by_rows(x):
    return reference(x, torch.tensor([[0.25], [0.5]]))


#: Each makes a function, and names the one that it must equal.
FUNCTIONS = {
    "per tensor": lambda: (lambda x: nqt.fake_quantize(x, QP), reference),
    "per channel": lambda: (lambda x: nqt.fake_quantize(x, ROWS), by_rows),
    "FakeQuantize": lambda: (observed(), reference),
    "LearnableFakeQuantize": lambda: (learned(), reference),
}


def cubed(function):
    return lambda x: (function(x) ** 3).sum()


def dual(function):
    def tangent(x):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, OTHER))))

    return tangent


def over_batch(function):
    return lambda x: torch.vmap(function, in_dims=1)(torch.stack([x, OTHER, -x], 1))


TRANSFORMS = {
    "forward_ad": dual,
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (OTHER,)),
    "linearize": lambda f: lambda x: func.linearize(f, x)[1](OTHER),
    "jacfwd": func.jacfwd,
    "jacrev": func.jacrev,
    "grad": lambda f: func.grad(cubed(f)),
    "hessian": lambda f: func.hessian(cubed(f)),
    "forward over forward": lambda f: func.jacfwd(func.jacfwd(cubed(f))),
    "reverse over forward": lambda f: func.jacrev(func.jacfwd(cubed(f))),
    "reverse over reverse": lambda f: func.jacrev(func.jacrev(cubed(f))),
    "autograd's hessian": lambda f: lambda x: torch.autograd.functional.hessian(cubed(f), x),
    "autograd's vectorized jacobian": lambda f: (
        lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True)
    ),
    "vmap": over_batch,
    "vmap of grad": lambda f: over_batch(func.grad(cubed(f))),
    "grad of vmap": lambda f: func.grad(cubed(over_batch(f))),
    "jvp of vmap": lambda f: lambda x: func.jvp(over_batch(f), (x,), (OTHER,)),
    "no_grad within two grads": lambda f: func.grad(
        lambda x: func.grad(lambda x: (x * x * torch.no_grad()(f)(x)).sum())(x).sum()
    ),
    "functionalize": func.functionalize,
}


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr", "ignore:Node .* target")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_transforms(name, transform):
    ours, theirs = map(TRANSFORMS[transform], FUNCTIONS[name]())
    assert_equal(ours(X), theirs(X))


def test_a_masked_tangent_is_zero():
    tangent = torch.tensor([2.0, torch.inf, 3.0])
    assert func.jvp(lambda x: nqt.fake_quantize(x, QP), (X[0],), (tangent,))[1].tolist() == [
        2,
        0,
        3,
    ]


def test_vmap_rounds_each_example_as_it_would_alone():
    qp, batch = nq.QParams("int4", 0.25, rounding="stochastic"), torch.full((3, 64), 0.1)
    y = torch.vmap(lambda x: nqt.fake_quantize(x, qp, seed=1))(batch)
    assert_equal(y, nq.fake_quantize(batch[0], qp, seed=1).expand(3, 64))
    y = torch.vmap(lambda x: nqt.fake_quantize(x, qp), randomness="different")(batch)
    assert len(y.unique(dim=0)) == 3


def loss_of(module):
    return lambda scale, x=X: func.functional_call(module, {"scale": scale}, x).sum()


def test_a_learned_scale_has_lsqs_gradient_for_each_example_and_each_model():
    def expected(scale, x):
        codes = (x / scale).round()
        return torch.where(codes == codes.clamp(-8, 7), codes - x / scale, codes.clamp(-8, 7)).sum()

    gradient, scales = func.grad(loss_of(learned())), torch.tensor([0.25, 0.5])
    for in_dims, arguments in ((None, 0), (scales[0], X)), ((0, None), (scales, X)):
        ours, theirs = (torch.vmap(f, in_dims)(*arguments) for f in (gradient, expected))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (func.jacfwd, "no derivative in forward mode"),
        (lambda f: func.grad(func.grad(f)), "no second derivative"),
    ],
)
def test_a_learned_scale_has_no_other_derivative(transform, message):
    with pytest.raises(NotImplementedError, match=message):
        transform(loss_of(learned()))(torch.tensor(0.25))


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def saved_trace(function):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(Calls(function), X), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


TRACERS = {
    "jit.trace": saved_trace,
    "make_fx": lambda f: make_fx(Calls(f))(X),
    "make_fx before dispatch": lambda f: make_fx(Calls(f), pre_dispatch=True)(X),
    "export": lambda f: torch.export.export(Calls(f), (X,), strict=False).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_trace_has_the_values_and_derivatives_of_a_new_input(name, tracer):
    function, expected = FUNCTIONS[name]()
    traced = TRACERS[tracer](function)
    assert_equal(dual(traced)(OTHER), dual(expected)(OTHER))
    x = OTHER.clone().requires_grad_()
    assert_equal(*(torch.autograd.grad(f(x), x, X) for f in (traced, expected)))


@pytest.mark.filterwarnings("error:Converting a tensor")
def test_a_trace_does_not_depend_on_the_size_of_an_input_that_needs_a_gradient():
    module, x = Calls(lambda x: nqt.fake_quantize(x, QP)), X.clone().requires_grad_()
    rows = {"x": {0: torch.export.Dim("rows")}}
    exported = torch.export.export(module, (x,), dynamic_shapes=rows, strict=False).module()
    large = OTHER.repeat(1 << 15, 1)
    for traced in torch.jit.trace(module, x), exported:
        assert_equal(traced(large), reference(large))


UNTRACEABLE = {
    "input": lambda x: nq.fake_quantize(x, QP),
    "item of a list": lambda x: torch.from_numpy(nq.fake_quantize([x], QP)),
    "scale": lambda x: nqt.fake_quantize(x, nq.QParams("int4", x.max())),
    "out": lambda x: nq.fake_quantize(np.ones((2, 3), "f4"), QP, out=x),
    "observer": lambda x: nqt.FakeQuantize(nq.MinMaxObserver(nq.Scheme("int4")))(x),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", UNTRACEABLE)
def test_a_tracer_never_takes_a_result_for_a_constant(name, tracer):
    with pytest.raises(TypeError, match=r"use nbquant\.torch\.fake_quantize"):
        TRACERS[tracer](UNTRACEABLE[name])


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_module_that_has_not_started_is_not_traced_as_the_identity(tracer):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=r"(?i)initialized|seen data"):
        TRACERS[tracer](nqt.LearnableFakeQuantize(nq.Scheme("int4")))


def test_compiled_code_calls_the_ordinary_functions_outside_its_graph():
    modules = observed(), learned()

    def function(x):
        observer, out = nq.MinMaxObserver(nq.Scheme("int4")), torch.zeros_like(x.T).T
        nq.fake_quantize(x + 1, nq.QParams("int4", torch.tensor(0.25)), out=out)
        applied = [nqt.fake_quantize(x, module.qparams()) for module in modules]
        return [out, observer.update(x).max, nq.choose_qparams(x, nq.NVFP4).scale, *applied]

    torch.compiler.reset()
    compiled = torch.compile(function, backend="eager")
    for x in X, OTHER, OTHER.bfloat16():
        ends = x.max().float(), nq.choose_qparams(x, nq.NVFP4).scale
        assert_equal(compiled(x), [reference(x + 1), *ends, reference(x), reference(x)])


@pytest.mark.parametrize("module", [nq, nqt])
def test_symbolic_tracing_is_refused(module):
    with pytest.raises(TypeError, match=r"Proxy of torch\.fx.*torch\.fx\.wrap"):
        torch.fx.symbolic_trace(lambda x: module.fake_quantize(x, QP))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_may_dequantize_its_constants():
    codes = nq.quantize(X, QP)
    traced = torch.jit.trace(lambda x: x + nq.dequantize(codes, QP), X)
    assert_equal(traced(OTHER), OTHER + reference(X))


def test_real_tensors_among_fake_ones_are_constants():
    scale, out = torch.tensor(0.25, dtype=torch.bfloat16), torch.zeros(2, 3)
    with FakeTensorMode():
        qp = nq.QParams("int4", scale)
    assert qp == QP
    program = TRACERS["export"](lambda x: x + nq.fake_quantize(X, nq.QParams("int4", scale)))
    assert_equal(program(OTHER), OTHER + reference(X))
    with pytest.raises(TypeError, match="out must not be a tensor under make_fx"):
        TRACERS["export"](lambda x: x + nq.fake_quantize(X, QP, out=out))


@pytest.mark.parametrize("mode", [FlopCounterMode(display=False), torch.device("meta")])
def test_modes_that_record_no_graph_change_nothing(mode):
    x = X.bfloat16()
    with mode:
        results = nq.fake_quantize(x, QP), nqt.fake_quantize(x, QP), nqt.fake_quantize(x.T, QP).T
    assert_equal(results, [reference(x)] * 3)


@pytest.mark.parametrize("transform", ["forward_ad", "jvp", "vmap of grad"])
def test_transforms_compile(transform):
    ours, theirs = map(TRANSFORMS[transform], FUNCTIONS["LearnableFakeQuantize"]())
    torch.compiler.reset()
    assert_equal(torch.compile(ours, backend="aot_eager", fullgraph=True)(X), theirs(X))
