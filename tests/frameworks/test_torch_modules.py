"""`FakeQuantize` and `LearnableFakeQuantize`."""

import copy
import io
import pickle

import pytest

import nbquant as nq

torch = pytest.importorskip("torch")
nqt = pytest.importorskip("nbquant.torch")

from torch.nn.utils import parametrize  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.frameworks.test_torch_function import assert_equal, value_and_gradient  # noqa: E402

UINT4 = nq.Scheme("uint4", axis=0, arithmetic="reciprocal")
MODULES = {
    "min-max": lambda: nqt.FakeQuantize(nq.MinMaxObserver(UINT4)),
    "delayed": lambda: nqt.FakeQuantize(nq.MovingAverageObserver(UINT4, 0.5), quant_delay=2),
    "learnable": lambda: nqt.LearnableFakeQuantize(UINT4),
}


def batch(seed):
    return torch.randn(3, 64, generator=torch.Generator().manual_seed(seed)) * (1 + seed)


def through_state_dict(module, new):
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(module).state_dict(), file)
    file.seek(0)
    torch.nn.Sequential(new).load_state_dict(torch.load(file, weights_only=True))
    return new


def test_training_follows_torchs_module():
    ours = nqt.FakeQuantize(nq.MovingAverageObserver(UINT4, 0.1))
    theirs = torch.ao.quantization.FakeQuantize(
        torch.ao.quantization.MovingAveragePerChannelMinMaxObserver, 0, 15, averaging_constant=0.1
    )
    for x in map(batch, range(3)):
        assert_equal(value_and_gradient(ours, x), value_and_gradient(theirs, x))
        assert_equal((ours.scale, ours.zero_point), (theirs.scale, theirs.zero_point))


def test_a_module_that_only_observes_reports_its_scale():
    module = nqt.FakeQuantize(nq.MinMaxObserver(nq.Scheme("uint8"))).disable_fake_quant()
    x = torch.tensor([0, 3, 510.0])
    assert module(x) is x
    assert module.scale == module.qparams().scale == 2
    assert module.enable_fake_quant()(x).tolist() == [0, 4, 510]


@pytest.mark.parametrize("freeze", [nqt.FakeQuantize.eval, nqt.FakeQuantize.disable_observer])
def test_a_frozen_module_keeps_its_qparams(freeze):
    module, qp = MODULES["min-max"](), nq.choose_qparams(batch(0), UINT4)
    module(batch(0))
    assert_equal(freeze(module)(batch(1)), nq.fake_quantize(batch(1), qp))
    assert module.qparams() == qp


def test_the_delay_counts_only_training_calls():
    module, x = MODULES["delayed"](), batch(0)
    modes = [True, False, False, True, False, True]
    assert [module.train(mode)(x) is x for mode in modes] == [True] * 4 + [False] * 2


def test_the_backward_pass_uses_the_qparams_of_its_own_forward_pass():
    module, x = MODULES["min-max"]().disable_observer(), batch(1).requires_grad_()
    module.observer.update(batch(0))
    y, mask = module(x), nq.gradient_mask(x, module.qparams())
    module.enable_observer()(batch(5))
    assert_equal(torch.autograd.grad(y.sum(), x)[0], mask.float())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant, compiled):
    torch.compiler.reset()
    module, plain = MODULES["delayed"](), MODULES["delayed"]()
    call = torch.compile(module, backend="aot_eager") if compiled else module
    for seed in range(4):
        x, same = batch(seed).requires_grad_(), batch(seed).requires_grad_()
        checkpoint(lambda x: call(x).square(), x, use_reentrant=reentrant).sum().backward()
        plain(same).square().sum().backward()
        assert_equal(x.grad, same.grad)
        assert_equal(module.state_dict(), plain.state_dict())


@pytest.mark.parametrize("calls", [0, 1])
@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize(
    "clone",
    [
        pytest.param(through_state_dict, id="state_dict"),
        pytest.param(lambda module, new: copy.deepcopy(module), id="deepcopy"),
        pytest.param(lambda module, new: pickle.loads(pickle.dumps(module)), id="pickle"),
        pytest.param(lambda module, new: copy.deepcopy(module).to("cpu", torch.bfloat16), id="to"),
    ],
)
def test_a_clone_carries_on_like_the_original(clone, kind, calls):
    module = MODULES[kind]()
    for _ in range(calls):
        module(batch(0))
    twin = clone(module, MODULES[kind]())
    # The clone runs first, so state that it shared with the original would show.
    results = [twin(batch(seed)) for seed in (1, 2, 3)]
    assert_equal(results, [module(batch(seed)) for seed in (1, 2, 3)])
    assert twin.qparams() == module.qparams()


def test_switches_and_histograms_are_saved():
    module, new = (nqt.FakeQuantize(nq.HistogramObserver(UINT4, bins=16)) for _ in range(2))
    module.disable_fake_quant()(batch(0))
    through_state_dict(module.disable_observer(), new)
    assert (new.observer_enabled, new.fake_quant_enabled) == (False, False)
    assert (new.observer.histogram == module.observer.histogram).all()


@pytest.mark.parametrize("kind", [nq.MinMaxObserver, nq.HistogramObserver])
@pytest.mark.parametrize("axis", [None, 0])
def test_a_new_module_has_every_key(kind, axis):
    module, new = (nqt.FakeQuantize(kind(nq.Scheme("int8", axis=axis))) for _ in range(2))
    blank = new.state_dict()
    module(batch(0))
    new.load_state_dict({key: module.state_dict()[key] for key in blank})
    assert new.qparams() == module.qparams()
    new.load_state_dict(blank)
    assert new.observer.state_dict() == {}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("older", [False, True])
def test_a_distributed_checkpoint_loads_into_a_new_module(tmp_path, older):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    module, new = (nqt.FakeQuantize(nq.MinMaxObserver(nq.Scheme("uint8"))) for _ in range(2))
    module(torch.tensor([0, 510.0]))
    saved, state = module.state_dict(), new.state_dict()
    if older:
        del saved["observed"]
    dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=older)
    dcp.load(state, checkpoint_id=tmp_path, planner=planner, no_dist=True)
    new.load_state_dict(state)
    assert new.scale == 2


def test_state_without_its_range_does_not_reset_the_observer():
    module = MODULES["min-max"]()
    module(batch(0))
    flags = {key: value for key, value in module.state_dict().items() if "." not in key}
    with pytest.raises(RuntimeError, match=r"Missing key.*observer\.min"):
        module.load_state_dict(flags)
    module.load_state_dict({"observer_enabled": torch.tensor(False)}, strict=False)
    assert module.qparams() == nq.choose_qparams(batch(0), UINT4)


def test_state_without_the_observed_flag_loads():
    module = MODULES["min-max"]()
    flags = {"observer_enabled": True, "fake_quant_enabled": True, "delay_left": 0}
    seen = {"observer.min": [0.0], "observer.max": [30.0], "observer.nonfinite": [0]}
    module.load_state_dict({key: torch.tensor(value) for key, value in (flags | seen).items()})
    assert module.scale.tolist() == [2]
    module.load_state_dict({key: torch.tensor(value) for key, value in flags.items()})
    assert module.observer.state_dict() == {}


def test_a_state_dict_that_does_not_fit_changes_nothing():
    module = MODULES["min-max"]()
    module(batch(0))
    state, qp = module.state_dict(), module.qparams()
    assert "delay_left" in module.load_state_dict({}, strict=False).missing_keys
    with pytest.raises(RuntimeError, match=r"Unexpected key.*extra"):
        module.load_state_dict(state | {"extra": torch.ones(1)})
    with pytest.raises(RuntimeError, match="in observer, state must hold finite ranges"):
        module.load_state_dict(state | {"observer.min": state["observer.max"] + 1})
    assert module.qparams() == qp


@pytest.mark.parametrize("kind", ["min-max", "learnable"])
def test_a_parametrized_weight_trains_and_exports_what_it_used(kind):
    torch.manual_seed(0)
    layer, module = torch.nn.Linear(64, 3), MODULES[kind]()
    parametrize.register_parametrization(layer, "weight", module)
    optimizer, losses = torch.optim.SGD(layer.parameters(), 0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(layer(batch(0)).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    codes = nq.quantize(layer.eval().parametrizations.weight.original, module.qparams())
    assert_equal(nq.dequantize(codes, module.qparams()), layer.weight)


@pytest.mark.parametrize("kind", MODULES)
def test_a_compiled_module_trains_like_an_eager_one(kind):
    torch.compiler.reset()
    module, eager = MODULES[kind](), MODULES[kind]()
    compiled = torch.compile(module, backend="aot_eager")
    for x in map(batch, range(4)):
        assert_equal(value_and_gradient(compiled, x), value_and_gradient(eager, x))
    torch.compiler.reset()
    whole = torch.compile(module.eval(), backend="aot_eager", fullgraph=True)
    assert_equal(whole(batch(5)), eager.eval()(batch(5)))


def test_a_module_with_a_frozen_range_trains_in_one_graph():
    torch.compiler.reset()
    module, eager = MODULES["min-max"](), MODULES["min-max"]()
    for x in map(batch, range(2)):
        module(x), eager(x)
    whole = torch.compile(module.disable_observer(), backend="aot_eager", fullgraph=True)
    expected = value_and_gradient(eager.disable_observer(), batch(5))
    assert_equal(value_and_gradient(whole, batch(5)), expected)


def test_a_compiled_module_notices_that_its_observer_changed():
    torch.compiler.reset()
    module = MODULES["min-max"]()
    module(batch(0))
    compiled = torch.compile(module.eval(), backend="eager")
    for x in map(batch, range(3)):
        module.observer.update(x)
        assert_equal(compiled(x), nq.fake_quantize(x, module.observer.qparams()))


def test_learned_gradients_are_torchs():
    module = MODULES["learnable"]()
    module(batch(0))
    x, dy = batch(1).requires_grad_(), batch(2)
    inputs = x, module.scale, module.zero_point
    theirs = torch._fake_quantize_learnable_per_channel_affine(*inputs, 0, 0, 15, (64 * 15) ** -0.5)
    assert_equal(module(x), theirs)
    expected = torch.autograd.grad(theirs, inputs, dy)
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close(torch.autograd.grad(module(x), inputs, dy), expected)


def test_the_gradient_of_a_block_scale_counts_the_tensor_scale():
    module = nqt.LearnableFakeQuantize(UINT4.replace(tensor_scale=0.25), grad_factor=1)
    plain = nqt.LearnableFakeQuantize(UINT4, grad_factor=1)
    for each in module, plain:
        each(batch(0)).sum().backward()
    assert_equal((module.scale * 0.25, module.scale.grad), (plain.scale, plain.scale.grad * 0.25))


@pytest.mark.parametrize(
    "scheme",
    [UINT4, UINT4.replace(mapping="symmetric"), UINT4.replace(mapping="float"), nq.MXFP4, nq.NVFP4],
    ids=["affine", "symmetric", "float", "MXFP4", "NVFP4"],
)
def test_the_learned_qparams_that_are_applied_are_exported(scheme):
    module, x = nqt.LearnableFakeQuantize(scheme), batch(0)
    module(x)
    first = module.qparams()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(0.61)[0] = -20
    # Pickling stores each scale in its format, and validates it.
    exported = pickle.loads(pickle.dumps(module.qparams()))
    assert_equal(module(x), nq.dequantize(nq.quantize(x, exported), exported))
    assert exported != first == nq.choose_qparams(x, scheme)


@pytest.mark.parametrize("how", ["eager", "compiled", "compiled within a model"])
def test_learning_starts_from_the_first_batch_with_a_range(how):
    torch.compiler.reset()
    module = MODULES["learnable"]()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    call = torch.nn.Sequential(module) if "model" in how else module
    call = call if how == "eager" else torch.compile(call, backend="aot_eager")
    for x in torch.empty(3, 0), torch.zeros(3, 64), torch.full((3, 64), torch.inf):
        assert_equal(call(x), x)
    y, qp = call(batch(0)), nq.choose_qparams(batch(0), UINT4)
    assert_equal(y, nq.fake_quantize(batch(0), qp))
    assert module.qparams() == qp
    y.sum().backward()
    optimizer.step()
    assert module.qparams() != qp


@pytest.mark.parametrize("blank", [0, torch.nan])
@pytest.mark.parametrize(
    "scheme", [UINT4, UINT4.replace(mapping="float"), nq.MXFP4, nq.NVFP4], ids=str
)
def test_a_block_without_a_range_starts_like_the_widest(scheme, blank):
    module, x = nqt.LearnableFakeQuantize(scheme), batch(0)
    x[1] = blank
    module(x)
    chosen = nq.choose_qparams(x[::2], scheme).scale
    assert_equal(module.qparams().scale[::2], chosen)
    assert (module.qparams().scale[1] == chosen.max()).all()
    assert not module(torch.zeros(3, 64))[1].any()


def test_a_learned_mx_scale_starts_from_the_finite_values():
    module = nqt.LearnableFakeQuantize(nq.MXFP4)
    module(torch.tensor([torch.inf, torch.nan, -12.0]))
    assert module.scale.tolist() == [2]


def test_there_are_no_learned_qparams_before_data_or_after_divergence():
    module = MODULES["learnable"]()
    with pytest.raises(ValueError, match="must see data first"):
        module.qparams()
    with torch.inference_mode():
        module(batch(0))
    module(batch(0)).sum().backward()
    module.scale.data[1] = torch.nan
    assert module(batch(0))[1].isnan().all()
    with pytest.raises(ValueError, match="scale must be finite"):
        module.qparams()


@pytest.mark.parametrize("kind", [nq.MinMaxObserver, nq.MovingAverageObserver])
@pytest.mark.parametrize(
    "scheme", [nq.Scheme("uint8"), nq.Scheme("int4", block=4), nq.NVFP4, nq.NF4]
)
def test_training_gives_the_same_with_and_without_the_dispatcher(kind, scheme):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(str(op))
            return op(*args, **(kwargs or {}))

    def step(module, x):
        y = module(x)
        return y, *torch.autograd.grad(y, x, dy), module.scale, module.observer.min

    seen, generator = set(), torch.Generator().manual_seed(0)
    direct, watched = (nq.torch.FakeQuantize(kind(scheme)) for _ in range(2))
    dy = torch.full((6, 32), torch.inf)
    for spread in 1, 3, 0.5, 9:
        x = (torch.randn(6, 32, generator=generator) * spread).requires_grad_()
        with Watching():
            expected = step(watched, x)
        assert all(map(torch.equal, step(direct, x), expected))
    assert "nbquant.call_module.default" in seen
    with pytest.warns(RuntimeWarning, match="skipped 192"):
        direct(dy)
    with pytest.raises(ValueError, match="as before"):
        nq.torch.FakeQuantize(kind(nq.Scheme("int8", axis=0)).update(x))(x[1:])
