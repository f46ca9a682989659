"""Buffers, compiled steps and prepared models on a GPU, against the CPU."""

import copy

import pytest

import nbquant as nq
from tests.cuda.hardware.test_training import ROWS, X, step

OBSERVERS = {
    "per tensor": lambda: nq.MinMaxObserver(nq.Scheme("uint8")),
    "per channel": lambda: nq.MovingAverageObserver(ROWS, 0.3),
    "histogram": lambda: nq.HistogramObserver(nq.Scheme("uint8"), 64),
}
FACTORS = (1, 3, 0.5, 4, 2)


@pytest.fixture(params=OBSERVERS)
def make(torch, request):
    return lambda *delay: nq.torch.FakeQuantize(OBSERVERS[request.param](), *delay)


@pytest.fixture
def x(torch):
    return torch.from_numpy(X)


@pytest.fixture
def assert_equal(torch):
    return lambda a, b: torch.testing.assert_close(a, b, rtol=0, atol=0, check_device=False)


def test_a_range_moves_to_the_gpu_and_back(make, x, assert_equal):
    moved, staying = make(1), make(1)
    for factor, place in zip(FACTORS, ("cpu", "cuda", "cuda", "cpu", "cuda"), strict=True):
        moved.to(place)
        assert {buffer.device.type for buffer in moved.buffers()} == {place}
        assert_equal(step(moved, factor * x.to(place)), step(staying, factor * x))
        assert_equal(moved.state_dict(), staying.state_dict())
    assert_equal(copy.deepcopy(moved).eval()(x.cuda()), staying.eval()(x))


def test_a_range_follows_the_input(make, x, assert_equal):
    moved, staying = make(), make()
    for factor, place in (1, "cpu"), (3, "cuda"), (2, "cuda"):
        assert_equal(step(moved, factor * x.to(place)), step(staying, factor * x))
    assert moved.observed_max.is_cuda


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("delay", [0, 2])
def test_a_compiled_step_observes(torch, make, x, assert_equal, delay, mode):
    ours, theirs = make(delay).cuda(), make(delay)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: ours(2 * x) + 1, mode=mode, fullgraph=True)
    for factor in FACTORS:
        expected = step(lambda x: theirs(2 * x) + 1, factor * x)
        assert_equal(step(compiled, factor * x.cuda()), expected)
        assert ours.qparams() == theirs.qparams()


def test_an_averaged_model_gets_the_range(torch, make, x, assert_equal):
    module = make()
    module.unused = torch.nn.Parameter(torch.ones(1))
    averaged = torch.optim.swa_utils.AveragedModel(module.cuda()).eval()
    for factor in FACTORS[:2]:
        module.train()(factor * x.cuda())
        averaged.update_parameters(module)
        assert_equal(averaged(x.cuda()), module.eval()(x.cuda()))


def test_a_module_observes_under_grad(torch, make, x, assert_equal):
    def gradient(module, x):
        return torch.func.grad(lambda x: module(x).square().sum())(x)

    assert_equal(gradient(make().cuda(), x.cuda()), gradient(make(), x))


def test_an_export_keeps_the_range(torch, make, x, assert_equal):
    module = make().cuda()
    expected = module(x.cuda())
    assert_equal(torch.export.export(module.eval(), (x.cuda(),)).module()(x.cuda()), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])
def test_low_precision_steps(torch, x, assert_equal, mode, dtype):
    def model(x):
        y = nq.torch.fake_quantize(2 * x, nq.MXFP8, clip_gradient=True)
        return nq.torch.quantize_gradient(y, noisy, seed=7)

    noisy, x = nq.NVFP4.replace(rounding="stochastic"), x[:, :192].to(getattr(torch, dtype))
    torch.compiler.reset()
    call = torch.compile(model, mode=mode, fullgraph=True) if mode else model
    for factor in FACTORS:
        assert_equal(step(call, factor * x.cuda()), step(model, factor * x))


def test_a_compiled_step_never_repeats_its_noise(torch, x):
    """Whether the operator is captured, and so refused, depends on torch's version."""
    noisy = nq.Scheme("int4", rounding="stochastic")
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: nq.torch.fake_quantize(2 * x, noisy) + 1, mode="reduce-overhead", fullgraph=True
    )
    results, refusal = set(), ""
    try:
        results = {compiled(x.cuda()).cpu().numpy().tobytes() for _ in FACTORS}
    except RuntimeError as error:
        refusal = str(error)
    assert len(results) == len(FACTORS) or "without a seed" in refusal


@pytest.mark.parametrize("how", ["eager", "compiled", "autocast"])
def test_a_model_that_trains_on_the_gpu_converts(torch, how):
    from tests.torch_models.models import Residual, assert_near, images

    torch.manual_seed(0)
    prepared = nq.torch.prepare(Residual().cuda()).train()
    before = copy.deepcopy(prepared).cpu()
    optimizer = torch.optim.SGD(prepared.parameters(), 0.01)
    torch.compiler.reset()
    call = torch.compile(prepared, fullgraph=True) if how == "compiled" else prepared
    for seed in range(3):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, how == "autocast"):
            call(images(seed).cuda()).square().mean().backward()
        optimizer.step()
    assert not torch.equal(prepared.stem.weight.cpu(), before.stem.weight)
    converted = nq.torch.convert(prepared)
    assert prepared.stem.weight.is_cuda
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = nq.torch.freeze(prepared).eval()(images(9).cuda()).cpu()
        assert_near(converted(images(9)), expected, 0.01)


def test_a_model_on_the_gpu_is_left_as_it_is(torch):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64))
    with pytest.warns(UserWarning, match="CPU"):
        assert type(nq.torch.quantize_model(copy.deepcopy(model).cuda())[0]) is torch.nn.Linear
    with pytest.raises((TypeError, ValueError), match="CPU"):
        nq.torch.quantize_model(model).cuda()(torch.ones(2, 64, device="cuda"))
