"""`nbquant.torch` on a GPU does what it does on the CPU."""

import copy

import pytest

import nbquant as nq
from tests.support import normal

X = normal((64, 200))
ROWS = nq.Scheme("uint4", axis=0)


@pytest.fixture(params=["observed", "histogram", "learned"])
def module(torch, request):
    from nbquant.torch import FakeQuantize, LearnableFakeQuantize

    return {
        "observed": FakeQuantize(nq.MovingAverageObserver(ROWS, 0.3)),
        "histogram": FakeQuantize(nq.HistogramObserver(nq.Scheme("uint8"), 64)),
        "learned": LearnableFakeQuantize(ROWS),
    }[request.param]


def step(module, x):
    x = x.clone().requires_grad_()
    y = module(x)
    y.backward(x.detach())
    return y.detach().cpu(), x.grad.cpu()


def test_training_steps(torch, module):
    on_gpu = copy.deepcopy(module).cuda()
    for factor in (1, 3, 0.5):
        x = factor * torch.from_numpy(X)
        torch.testing.assert_close(step(on_gpu, x.cuda()), step(module, x), rtol=0, atol=0)
    for ours, expected in zip(on_gpu.parameters(), module.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), expected.grad, rtol=1e-4, atol=1e-5)
    assert on_gpu.qparams() == module.qparams()


def test_state_moves_between_devices(torch, module):
    x, fresh = torch.from_numpy(X), copy.deepcopy(module)
    expected = module.cuda()(x.cuda()).cpu()
    fresh.load_state_dict(module.state_dict())
    assert torch.equal(fresh.cpu().eval()(x), expected)
    assert torch.equal(module.cpu().eval()(x), expected)


@pytest.mark.parametrize("chosen_on", ["cpu", "cuda"])
def test_one_compiled_graph(torch, chosen_on):
    from nbquant.torch import fake_quantize

    x = torch.from_numpy(X)
    qp = nq.choose_qparams(x.to(chosen_on), ROWS)

    def model(x):
        return fake_quantize(2 * x, qp) + 1

    compiled = torch.compile(model, fullgraph=True)
    torch.testing.assert_close(step(compiled, x.cuda()), step(model, x), rtol=0, atol=0)


def test_a_training_step_never_waits(torch):
    from nbquant.torch import FakeQuantize

    module = FakeQuantize(nq.MovingAverageObserver(ROWS))
    x = torch.from_numpy(X).cuda().requires_grad_()
    for _ in range(2):
        module(x).sum().backward()
    torch.cuda._sleep(1 << 32)
    module(x).sum().backward()
    assert not torch.cuda.current_stream().query()
