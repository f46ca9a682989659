"""What follows from a `FakeQuantize` having its state in buffers."""

import copy
import subprocess
import sys

import pytest

import nbquant as nq

torch = pytest.importorskip("torch")
nqt = pytest.importorskip("nbquant.torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.frameworks.test_torch_function import assert_equal, value_and_gradient  # noqa: E402
from tests.frameworks.test_torch_modules import UINT4, batch  # noqa: E402
from tests.frameworks.test_torch_transforms import Calls  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:a FakeQuantize that has seen no data")


class OwnObserver(nq.MinMaxObserver):
    def _range(self, state):
        return state.min / 2, state.max / 2


OBSERVERS = {
    "subclass": lambda: OwnObserver(UINT4),
    "per tensor": lambda: nq.MinMaxObserver(nq.Scheme("uint8")),
    "per channel": lambda: nq.MovingAverageObserver(UINT4, 0.3),
    "blocks": lambda: nq.MinMaxObserver(nq.NVFP4),
    "histogram": lambda: nq.HistogramObserver(nq.Scheme("uint8"), 64),
}
EACH_OBSERVER = pytest.mark.parametrize("make", OBSERVERS.values(), ids=OBSERVERS)


def whole(module, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(module, backend=backend, fullgraph=True)


@EACH_OBSERVER
@pytest.mark.parametrize("wrap", [lambda module: module, whole], ids=["eager", "compiled"])
def test_before_any_data_the_input_passes_with_a_warning(wrap, make):
    call, x = wrap(nqt.FakeQuantize(make()).eval()), batch(0)
    with pytest.warns(RuntimeWarning, match="has seen no data"):
        assert_equal(value_and_gradient(call, x), value_and_gradient(torch.clone, x))


def test_an_observer_with_qparams_of_its_own_needs_no_data():
    class Fixed(nq.MinMaxObserver):
        def qparams(self):
            return nq.QParams("int8", 0.5)

    module = nqt.FakeQuantize(Fixed(UINT4)).eval()
    assert module(torch.tensor([0.7])) == whole(module)(torch.tensor([0.7])) == 0.5


@EACH_OBSERVER
@pytest.mark.parametrize("delay", [0, 2])
def test_every_training_step_is_one_graph(delay, make):
    module, observer = nqt.FakeQuantize(make(), delay), make()
    compiled = whole(module)
    for step in range(5):
        x = batch(step)
        qp = observer.update(x).qparams()
        expected = torch.clone if step < delay else lambda x, qp=qp: nqt.fake_quantize(x, qp)
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            assert_equal(value_and_gradient(compiled, x), value_and_gradient(expected, x))
        assert module.qparams() == qp
    assert_equal(module.eval()(x), nq.fake_quantize(x, qp))


def test_inductor_keeps_the_updates():
    module, observer = nqt.FakeQuantize(OBSERVERS["per channel"](), 1), OBSERVERS["per channel"]()
    compiled = whole(lambda x: module(module(2 * x) + 1), "inductor")
    twin = nqt.FakeQuantize(observer, 1)
    for x in map(batch, range(3)):
        assert_equal(
            value_and_gradient(compiled, x), value_and_gradient(lambda x: twin(twin(2 * x) + 1), x)
        )
    assert module.qparams() == observer.qparams()


def test_a_compiled_step_widens_the_range_for_float64_and_refuses_other_channels():
    module, observer = nqt.FakeQuantize(OBSERVERS["per channel"]()), OBSERVERS["per channel"]()
    compiled = whole(module)
    for x in batch(0), batch(1).double() / 3, batch(2):
        compiled(x), observer.update(x)
    assert_equal(module.observer.max, observer.max)
    with pytest.raises(ValueError, match="as before"):
        compiled(batch(0)[:2])


@EACH_OBSERVER
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_gives_the_eager_values(strict, make):
    module = nqt.FakeQuantize(make())
    module(batch(0))
    program = torch.export.export(module.eval(), (batch(0),), strict=strict)
    module.train()(batch(5))
    y = program.module()(batch(1))
    assert type(y) is torch.Tensor
    assert_equal(y, nq.fake_quantize(batch(1), make().update(batch(0)).qparams()))


def test_a_strict_export_keeps_the_values_of_numpy_qparams():
    qp = nq.choose_qparams(batch(0).numpy(), UINT4)
    program = torch.export.export(
        Calls(lambda x: nqt.fake_quantize(x, qp)), (batch(0),), strict=True
    )
    assert_equal(program.module()(batch(1)), nq.fake_quantize(batch(1), qp))


@EACH_OBSERVER
def test_an_averaged_model_gets_the_range_and_the_delay(make):
    module = nqt.FakeQuantize(make(), quant_delay=2)
    module.unused = torch.nn.Parameter(torch.ones(1))
    averaged = torch.optim.swa_utils.AveragedModel(module).eval()
    compiled = whole(averaged)
    for seed in range(1, 4):
        module.train()(batch(seed))
        averaged.update_parameters(module)
        for each in compiled, averaged:
            assert_equal(each(batch(5)), module.eval()(batch(5)))
    assert not torch.equal(averaged(batch(5)), batch(5))
    assert_equal(averaged.module.state_dict(), module.state_dict())


TWO_RANKS = """
import os, sys, torch, nbquant as nq
from torch import distributed, nn
rank = int(sys.argv[1])
distributed.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
module = nq.torch.FakeQuantize(nq.MinMaxObserver(nq.Scheme("uint8", axis=1)))
model = nn.parallel.DistributedDataParallel(nn.Sequential(module, nn.Linear(1, 1)))
for top in 255.0, 510.0:
    model(torch.tensor([[0], [top * (1 + rank)]])).sum().backward()
own = module.scale.item()
model.eval()(torch.ones(1, 1))
print(own, module.scale.item(), flush=True)
distributed.barrier()
os._exit(0)
"""


def test_two_ranks_end_with_the_first_one_s_range(tmp_path):
    command = [sys.executable, "-c", TWO_RANKS]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path / "store"], stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    printed = [rank.communicate(timeout=300)[0].splitlines()[-1] for rank in ranks]
    assert printed == ["2.0 2.0", "4.0 2.0"]


@pytest.mark.parametrize(
    "freeze",
    [
        nqt.freeze,
        lambda model: model.apply(torch.ao.quantization.disable_observer),
        lambda model: model.apply(nqt.FakeQuantize.disable_observer),
    ],
)
def test_a_model_is_frozen_in_one_line(freeze):
    model = torch.nn.Sequential(torch.nn.ReLU(), nqt.FakeQuantize(OBSERVERS["per tensor"]()))
    model(torch.tensor([255.0]))
    freeze(model)(torch.tensor([510.0]))
    assert model[1].scale == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: nqt.FakeQuantize(nq.MinMaxObserver(UINT4), 1),
        lambda: nqt.LearnableFakeQuantize(UINT4),
    ],
)
def test_the_meta_device_gives_shapes(make):
    with torch.device("meta"):
        module = make()
        for each in module, copy.deepcopy(module).to("meta").eval():
            y = each(torch.empty(3, 64))
            assert (y.shape, y.is_meta) == ((3, 64), True)


def test_a_shared_observer_stays_shared_in_a_copy():
    observer = OBSERVERS["per channel"]()
    model = torch.nn.ModuleList([nqt.FakeQuantize(observer), nqt.FakeQuantize(observer)])
    for pair in copy.deepcopy(model), model:
        pair[0](batch(0))
        assert_equal(whole(pair[1].eval())(batch(1)), pair[0].eval()(batch(1)))
        assert pair[0].observer is pair[1].observer


def test_the_observer_follows_whatever_is_done_to_the_buffers():
    module = nqt.FakeQuantize(OBSERVERS["per tensor"]())
    with torch.inference_mode():
        module(torch.tensor([0, 255.0]))
    module.eval().share_memory().half()
    assert (module(torch.tensor([3.0])), module.observed_max.is_shared()) == (3, True)
    module.observed_max.data.mul_(2)
    assert (module.observer.max, module(torch.tensor([3.0]))) == (510, 4)
    for buffer in module.observed_min, module.observed_max:
        buffer.data = buffer.bfloat16()
    assert module(torch.tensor([3.0])) == 4
    module.observed_min, module.observed_max = torch.tensor(0.0), torch.tensor(1020.0)
    assert (module(torch.tensor([5.0])), module.state_dict()["observer.max"]) == (4, 1020)
    given = {"observed_min": torch.tensor(0.0), "observed_max": torch.tensor(255.0)}
    assert torch.func.functional_call(module, given, torch.tensor([5.2])) == 5
    assert module.scale == 4


@EACH_OBSERVER
def test_it_observes_under_grad_and_vmap(make):
    module, observer = nqt.FakeQuantize(make()), make()
    dx = torch.func.grad(lambda x: module(x).sum())(batch(0))
    assert_equal(dx, nq.gradient_mask(batch(0), observer.update(batch(0)).qparams()).float())
    examples = batch(1), batch(2)
    y = torch.vmap(module)(torch.stack(examples))
    batches = examples if observer.scheme.block else [torch.cat(examples, 1)]
    expected = torch.cat([nq.fake_quantize(x, observer.update(x).qparams()) for x in batches], 1)
    assert_equal(torch.cat(tuple(y), 1), expected)


def test_one_graph_serves_every_module_and_observer():
    shared = OBSERVERS["per channel"]()
    modules = [nqt.FakeQuantize(each) for each in (shared, shared, OBSERVERS["per channel"]())]
    compiled, reference = whole(lambda a, b, x: b(a(x) + 1)), OBSERVERS["per channel"]()
    first = nq.fake_quantize(batch(0), reference.update(batch(0)).qparams()) + 1
    assert_equal(
        compiled(*modules[:2], batch(0)), nq.fake_quantize(first, reference.update(first).qparams())
    )
    compiled = whole(lambda module, x: module(x))
    compiled(modules[2], batch(0))
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            compiled(nqt.FakeQuantize(OBSERVERS["per channel"]()), batch(0))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_two_compiled_calls_on_one_input_both_count(backend):
    module, observer = nqt.FakeQuantize(OBSERVERS["per channel"]()), OBSERVERS["per channel"]()
    compiled = whole(lambda x: module(x).sin() + module(x).cos(), backend)
    for x in map(batch, range(2)):
        compiled(x.requires_grad_()).sum().backward()
        observer.update(x).update(x)
    assert module.qparams() == observer.qparams()


def test_two_compiled_checkpoints_may_come_before_one_backward_pass():
    module, x = nqt.FakeQuantize(OBSERVERS["per tensor"]()), batch(0).requires_grad_()
    compiled = whole(lambda x: checkpoint(lambda x: module(x).square(), x, use_reentrant=False))
    (compiled(x).sum() + compiled(x / 2).sum()).backward()
    assert_equal(x.grad, 2 * module.eval()(x.detach()) + module(x.detach() / 2))


@EACH_OBSERVER
def test_a_functional_call_with_the_first_buffers_keeps_what_it_observed(make):
    module, observer = nqt.FakeQuantize(make()), make()
    buffers = dict(module.named_buffers())
    for x in map(batch, range(2)):
        torch.func.functional_call(module, buffers, x)
        assert module.qparams() == observer.update(x).qparams()


def test_an_ensemble_has_the_range_of_each_model():
    modules = [nqt.FakeQuantize(OwnObserver(UINT4)) for _ in range(2)]
    for seed, module in enumerate(modules):
        module(batch(seed)), module.eval()
    (_, buffers), x = torch.func.stack_module_state(modules), batch(3)
    y = torch.vmap(lambda own: torch.func.functional_call(modules[0], own, x))(buffers)
    assert_equal(y, torch.stack([module(batch(3)) for module in modules]))
    with pytest.raises(ValueError, match="must hold an observer's state"):
        torch.func.functional_call(modules[0], {"observed_min": torch.zeros(9)}, batch(3))
