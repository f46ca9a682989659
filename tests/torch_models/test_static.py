"""`prepare` and `convert`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import nbquant as nq
import nbquant.torch as nt
from nbquant.nn import _static
from tests.torch_models.models import (
    INT4,
    Residual,
    assert_equal,
    assert_near,
    calibrated,
    images,
    randomize_norms,
    rounded,
)

pytestmark = pytest.mark.filterwarnings("error:prepare left", "error:convert left")
INT8 = nq.Scheme("int8", "symmetric", axis=0)


def by_torch(x, *seen):
    """What torch's own observer and operator make of an input."""
    observer = torch.ao.quantization.MinMaxObserver()
    for batch in seen:
        observer(batch)
    scale, zero = observer.calculate_qparams()
    return torch.fake_quantize_per_tensor_affine(x, scale.item(), zero.item(), 0, 255)


LAYERS = {
    "linear": (lambda: nn.Linear(37, 21), (2, 5, 37)),
    "one row": (lambda: nn.Linear(37, 21, bias=False), (37,)),
    "1-D": (lambda: nn.Conv1d(6, 8, 3, 2, 2, 2, groups=2), (3, 6, 17)),
    "1-D unbatched": (lambda: nn.Conv1d(6, 8, 4, padding="same"), (6, 17)),
    "2-D": (lambda: nn.Conv2d(5, 70, (3, 2), (2, 1), (1, 0), (1, 2)), (2, 5, 9, 11)),
    "2-D unbatched": (lambda: nn.Conv2d(5, 1, 2, padding="same"), (5, 9, 11)),
    "depthwise": (lambda: nn.Conv2d(19, 19, 3, 1, 1, groups=19), (2, 19, 9, 11)),
    "reflected": (
        lambda: nn.Conv2d(1, 4, 3, padding=(1, 2), padding_mode="reflect"),
        (2, 1, 9, 11),
    ),
    "circular": (lambda: nn.Conv1d(2, 4, 3, padding=1, padding_mode="circular"), (2, 2, 9)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("scheme", [INT8, nq.Scheme("uint4")], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_computes_the_float_layer_of_rounded_operands(name, scheme):
    layer, (first, second, x) = LAYERS[name][0](), torch.randn(3, *LAYERS[name][1])
    prepared, reference = calibrated(layer, first, second, weights=scheme), copy.deepcopy(layer)
    reference.weight.data = rounded(layer.weight, scheme)
    x = (2 * x).requires_grad_()
    expected = reference(by_torch(x, first, second))
    dy, converted = torch.randn_like(expected), nt.convert(prepared)
    assert isinstance(converted, nt.Int8Layer)
    for each in prepared, converted:
        assert_near(each(x), expected)
        assert_near(
            *(torch.autograd.grad(y, x, dy, retain_graph=True)[0] for y in (each(x), expected))
        )
    assert_equal(converted(x.detach()), converted(x))
    assert converted(x.detach()).is_contiguous()
    assert_equal(converted.weight, reference.weight.data)


def test_inputs_of_any_order_and_dtype():
    x = images()
    converted = nt.convert(calibrated(nn.Conv2d(3, 8, 3), x))
    expected = converted(x)
    gapped = torch.stack([x, x], -1)[..., 0]
    for same in x.contiguous(memory_format=torch.channels_last), gapped, torch._neg_view(-x):
        assert_equal(converted(same), expected)
    assert converted(x[:0]).shape == (0, 8, 10, 10)
    half = x.bfloat16()
    assert_equal(converted.bfloat16()(half), converted(half.float()).bfloat16())
    assert_equal(converted(x), expected)


def test_a_norm_is_folded_as_torch_folds_it():
    model = randomize_norms(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))).eval()
    reference, prepared = fuse_conv_bn_eval(*model), calibrated(model, images())
    reference.weight.data = rounded(reference.weight, INT8)
    for each in prepared, nt.convert(prepared):
        assert_near(each(images()), reference(by_torch(images(), images())))
    assert not any(isinstance(m, nn.BatchNorm2d) for m in nt.convert(prepared).modules())


def test_in_training_a_norm_sees_the_batch_and_the_weight_is_rounded_as_folded():
    model = randomize_norms(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))
    model[1].weight.data[0] = 0
    scheme, (conv, norm) = nq.Scheme("int4"), model
    prepared = nt.prepare(model, scheme, None)
    gain = (norm.weight / (norm.running_var + norm.eps).sqrt()).detach().view(-1, 1, 1, 1)
    gain[0] = 1
    conv.weight.data = rounded(conv.weight * gain, scheme) / gain
    results = [each(images()) for each in (prepared, model)]
    assert_near(*results)
    assert_near(prepared[0].norm.running_var, norm.running_var)
    for y in results:
        (y * images(1)[:, :1, 2:, 2:]).sum().backward()
    assert_near(prepared[0].weight.grad, conv.weight.grad, 1e-4)
    assert_near(prepared[0].norm.weight.grad, norm.weight.grad, 1e-4)
    assert norm.weight.grad[0] != 0


@torch.no_grad()
def test_each_converted_layer_gives_the_prepared_one_s_result():
    model = Residual().eval()
    before, prepared = copy.deepcopy(model.state_dict()), calibrated(model, images(), images(1))
    converted, calls = nt.convert(prepared), {}
    for name, layer in prepared.named_modules():
        if isinstance(layer, nt.PreparedLayer):
            layer.register_forward_hook(
                lambda _, x, y, name=name: calls.update({name: (x[0].clone(), y.clone())})
            )
    assert_near(converted(images(2)), prepared(images(2)), 0.01)
    assert_near(converted(images(2)), model(images(2)), 0.03)
    assert len(calls) == 6
    for name, (x, y) in calls.items():
        assert_near(converted.get_submodule(name)(x), y)
    assert type(converted) is Residual
    assert (list(converted.parameters()), type(converted.pool)) == ([], nn.Identity)
    assert_equal(model.state_dict(), before)


class Pooling(nn.Module):
    def __init__(self, first, pool):
        super().__init__()
        self.first, self.pool, self.last = first, pool, nn.Conv2d(6, 3, 1)

    def forward(self, x):
        return self.last(self.pool(self.first(x).relu()))


def test_a_pool_stays_where_other_code_may_want_what_comes_before_it():
    class WithFeatures(Pooling):
        def features(self, x):
            return self.first(x)

    layers = nn.Conv2d(3, 6, 1), nn.MaxPool2d(2)
    assert isinstance(nt.prepare(WithFeatures(*layers)).pool, nn.MaxPool2d)
    assert isinstance(nt.prepare(nn.Sequential(*layers, nn.Conv2d(6, 3, 1)))[1], nn.MaxPool2d)


@pytest.mark.parametrize(
    "pool", [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d((2, 3), 1, 1, 2)], ids=str
)
@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize("most_bytes", [1, 3000, 1 << 20])
def test_pieces_of_any_size_give_the_same(most_bytes, groups, pool, monkeypatch):
    monkeypatch.setattr(_static, "_BYTES_PER_THREAD", most_bytes)
    first = nn.Conv2d(6, 6, 3, (2, 1), (4, 1), groups=groups)
    x = torch.randn(5, 6, 21, 9)
    model = Pooling(first, pool)
    converted, apart = (nt.convert(calibrated(model, x, ignore=each)) for each in ((), "pool"))
    assert (type(converted.pool), type(apart.pool)) == (nn.Identity, nn.MaxPool2d)
    assert_equal(converted(x), apart(x))
    assert_near(apart.first(x), calibrated(first, x)(x))
    assert_equal(converted(x), torch.cat([converted(image[None]) for image in x]))


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.other = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 1)
        self.norm, self.wiring = nn.BatchNorm2d(3), wiring
        randomize_norms(self)

    def forward(self, x, extra=None):
        return self.wiring(self, x, extra) + self.other(x)


@pytest.mark.parametrize(
    ("wiring", "is_folded"),
    [
        (lambda m, x, _: m.norm(m.conv(m.norm(m.conv(x)))), True),
        (lambda m, x, _: m.norm(y := m.conv(x)) + y, False),
        (lambda m, x, _: m.norm(m.conv(x)) + m.norm(x), False),
        (lambda m, x, _: m.norm(m.conv(x)) + m.conv(x), False),
        (lambda m, x, _: m.norm(m.conv(x).relu()), False),
        (lambda m, x, _: m.norm(m.conv(x)) + m.norm.running_mean.sum(), False),
        (lambda m, x, _: m.norm(y := m.conv(x)) + (y if m.training else 0), False),
        (lambda m, x, extra: m.norm(y := m.conv(x)) + (y if extra is None else 0), False),
        (lambda m, x, _: vars(m).update(kept=(y := m.conv(x))) or m.norm(y), False),
    ],
)
def test_a_norm_is_folded_only_where_nothing_can_tell(wiring, is_folded):
    model = Wired(wiring).eval()
    converted = nt.convert(calibrated(model, images()))
    assert isinstance(converted.norm, nn.Identity) == is_folded
    assert_near(converted(images()), model(images()), 0.03)


def test_a_model_that_cannot_be_traced_is_folded_where_its_parts_can():
    model = Wired(lambda m, x, _: m.norm(m.conv(x)) if x.sum() > -1e9 else x).eval()
    model.other = randomize_norms(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)))
    with pytest.warns(UserWarning, match="prepare left norm .* cannot follow"):
        converted = nt.convert(calibrated(model, images()))
    assert (type(converted.norm), type(converted.other[1])) == (nn.BatchNorm2d, nn.Identity)
    assert_near(converted(images()), model(images()), 0.03)


class Tapping(Wired):
    def forward(self, x):
        results = [x[None] if x.dim() == 3 else x]
        for module in self.other:
            results.append(module(results[-1]))
        return results[1]


class Slicing(Wired):
    def forward(self, x):
        return self.inner.other[:1](x)


class InHelper(Wired):
    def forward(self, x, extra):
        return self.helper(self.conv(x), extra)

    def helper(self, y, extra):
        return self.norm(y + extra if isinstance(extra, torch.Tensor) else y)


class Flagged(Wired):
    def forward(self, x, extra=False):
        y = self.conv(x)
        return y if extra is True else self.norm(y)


class Optional(Wired):
    def forward(self, x, extra):
        y = self.conv(x)
        return y if extra is None else self.norm(y)


class Frozen(Wired):
    def forward(self, x):
        return self.norm(self.conv(x))

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        (Tapping, ()),
        (Slicing, ()),
        (InHelper, (torch.ones(1),)),
        (Flagged, (True,)),
        (Optional, (None,)),
        (Frozen, ()),
    ],
)
def test_what_a_trace_would_miss_is_not_folded(kind, extra):
    model = kind(None).eval()
    model.other = randomize_norms(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))).eval()
    model.inner = nn.ModuleDict({"other": copy.deepcopy(model.other)})
    with pytest.warns(UserWarning, match="cannot be folded"):
        prepared = nt.prepare(model)
    assert_near(prepared(images(), *extra), model(images(), *extra), 0.03)


def test_a_norm_with_code_of_its_own_is_named():
    class WithReLU(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.warns(UserWarning, match="left 1 .* has code of its own, from WithReLU"):
        nt.prepare(nn.Sequential(nn.Conv2d(3, 3, 1), WithReLU(3)))


def test_tracing_cannot_change_the_model():
    model = Wired(lambda m, x, _: [p.data.zero_() for p in m.parameters()] and m.norm(m.conv(x)))
    before = copy.deepcopy(model.state_dict())
    nt.prepare(model)
    assert_equal(model.state_dict(), before)


def test_tracing_runs_no_hook():
    model, seen = nn.Sequential(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))), []
    model[0].register_forward_hook(lambda *arguments: seen.append(arguments))
    assert isinstance(nt.prepare(model)[0][1], nn.Identity)
    assert seen == []


def test_a_layer_that_stays_prepared_passes_no_odd_strides_on():
    model = Wired(lambda m, x, _: m.other(m.conv(x)).view(4, -1).view_as(x))
    converted = nt.convert(calibrated(model, images()), ignore="other")
    assert_near(converted(images()), model(images()), 0.03)


def test_a_norm_along_another_axis_is_refused_until_it_is_ignored():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(5, 4, 4)
    with pytest.raises(ValueError, match="name it in prepare's ignore"):
        calibrated(model, x)
    assert_near(nt.convert(calibrated(randomize_norms(model), x, ignore="1"))(x), model(x), 0.03)


@pytest.mark.parametrize("is_training", [False, True])
def test_it_observes_until_it_is_frozen_and_the_copies_share_nothing(is_training):
    prepared = nt.prepare(nn.Linear(2, 2).train(is_training))
    prepared(torch.tensor([0, 255.0]))
    converted = nt.convert(prepared)
    prepared(torch.tensor([0, 510.0]))
    nt.freeze(prepared)(torch.tensor([0, 999.0]))
    assert (converted.input_scale, prepared.input_quantizer.scale) == (1, 2)
    assert (converted.training, prepared.training) == (False, is_training)


def test_an_observer_is_a_template():
    template = nq.HistogramObserver(nq.Scheme("int8"), 64, "percentile", percentile=80).update(
        [99.0]
    )
    x, model = torch.randn(500, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    converted = nt.convert(calibrated(model, x, activations=template))
    assert template.max == 99
    assert converted[0].input_scale == template.reset().update(x).qparams().scale


def test_training_recovers_what_two_bits_lose():
    teacher, x = Residual().eval(), images(batch=64)
    target, prepared = teacher(x).detach(), nt.prepare(teacher, nq.Scheme("int2", axis=0))
    optimizer, losses = torch.optim.Adam(prepared.parameters(), 0.003), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append((prepared(x) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert (nt.convert(prepared)(x) - target).square().mean() < losses[0] / 2


@pytest.mark.parametrize("activations", [None, nq.Scheme("uint8")], ids=str)
def test_a_linear_layer_with_groups_becomes_a_packed_one(activations):
    model, x = (
        randomize_norms(nn.Sequential(nn.Linear(64, 8), nn.BatchNorm1d(8))),
        torch.randn(9, 64),
    )
    prepared = calibrated(model, x, weights=INT4, activations=activations)
    converted = nt.convert(prepared)
    assert isinstance(converted[0], nt.QuantizedLinear)
    assert_near(converted(3 * x), prepared(3 * x))


def test_a_convolution_that_no_kernel_runs_keeps_rounding():
    prepared = nt.prepare(nn.Sequential(nn.Conv2d(3, 8, 3)), nq.MXFP4)
    prepared(images())
    with pytest.warns(UserWarning, match="convert left 0 rounding in floating point"):
        converted = nt.convert(prepared)
    assert_equal(converted(3 * images()), nt.freeze(prepared)(3 * images()))


def test_converting_before_data_names_the_layers():
    prepared = nt.prepare(Residual())
    with pytest.raises(
        ValueError, match=r"seen no data.*: stem, block\.0, left, right, line, head\.0$"
    ):
        nt.convert(prepared)
    prepared.stem(images()), prepared.head(torch.randn(4, 6))
    prepared.stem.weight.data[0] = torch.inf
    with pytest.raises(ValueError, match=r"not finite: stem; .*: block\.0, left$"):
        nt.convert(prepared, ignore=["right", "line"])
    converted = nt.convert(prepared, ignore=["stem", "block", "left", "right", "line"])
    assert (type(converted.left), type(converted.head[0])) == (nt.PreparedLayer, nt.Int8Layer)


def test_torchs_transformer():
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    with pytest.warns(UserWarning, match="self_attn.out_proj .* never called|left self_attn in"):
        converted = nt.convert(calibrated(model, x))
    assert isinstance(converted.linear2, nt.Int8Layer)
    assert_near(converted(x), model(x), 0.01)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.weight_codes.neg_(),
        lambda m: m.input_scale.data.mul_(2),
        lambda m: setattr(m, "bias", m.bias + 1),
    ],
)
def test_a_buffer_that_is_changed_takes_effect(change):
    converted = nt.convert(calibrated(nn.Conv2d(3, 8, 3), images()))
    before = converted(images())
    change(converted)
    assert not torch.equal(converted(images()), before)
    assert_equal(converted(images()), copy.deepcopy(converted)(images()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nt.prepare(Residual(), activations="dynamic"), TypeError, "activations must be"),
        (lambda: nt.prepare(Residual(), INT8.replace(axis=3)), ValueError, "does not fit stem"),
        (lambda: nt.convert(Residual()), ValueError, "has no prepared layer"),
        (lambda: nt.convert(None), TypeError, "prepared must be a Module"),
        (lambda: nt.freeze(None), TypeError, "model must be a Module"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "x", "error", "message"),
    [
        ("linear", torch.ones(2, 36), ValueError, "37 features"),
        ("2-D", torch.ones(2, 4, 9, 9), ValueError, "5 channels"),
        ("2-D", torch.ones(9, 9), ValueError, "4 axes, or one fewer"),
        ("2-D", torch.ones(1, 5, 9, 1), ValueError, "padded width of at least 3"),
        ("2-D", torch.ones(1, 5, 9, 9, dtype=torch.uint8), TypeError, "not uint8"),
    ],
)
def test_bad_inputs(name, x, error, message):
    converted = nt.convert(calibrated(LAYERS[name][0](), torch.randn(LAYERS[name][1])))
    with pytest.raises(error, match=message):
        converted(x)
