"""onnxruntime runs what both of torch's exporters write, with nbquant's results."""

import collections

import pytest
import torch
from torch import nn

import nbquant as nq
import nbquant.torch as nt
from tests.torch_models.models import (
    INT4,
    Residual,
    assert_equal,
    assert_near,
    calibrated,
    images,
    tokens,
)

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=[True, False], ids=["dynamo", "torchscript"])
def exported(request, tmp_path):
    """Gives the model as a function of any batch, and counts its nodes."""

    def export(model, x, dynamic=True, fuses=False):
        path, options = tmp_path / "model.onnx", {"input_names": ["x"], "dynamo": request.param}
        if dynamic and request.param:
            options["dynamic_shapes"] = ({0: "batch"},)
        elif dynamic:
            options["dynamic_axes"] = {"x": {0: "batch"}}
        torch.onnx.export(model.eval(), (x,), path, verbose=False, **options)
        settings = onnxruntime.SessionOptions()
        # Its fused int8 kernels round biases, and without VNNI they saturate.
        settings.add_session_config_entry("session.disable_quant_qdq", str(int(not fuses)))
        session = onnxruntime.InferenceSession(path, settings)
        nodes = collections.Counter(node.op_type for node in onnx.load(path).graph.node)
        return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), nodes

    return export


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.stack([module(x) for module in self])


class Calls(nn.Module):
    def __init__(self, qp):
        super().__init__()
        self.qp = qp

    def forward(self, x):
        return nt.fake_quantize(x, self.qp)


def test_fake_quantization_keeps_its_bits(exported):
    x = torch.randn(6, 10)
    schemes = [
        nq.Scheme("uint8"),
        nq.Scheme("int8", "symmetric", axis=-1),
        nq.Scheme("int4", axis=0),
        nq.Scheme("uint8", reduce_range=True, block=4),
        nq.Scheme("int3", block=(4, 5), scale_format="float16"),
        nq.Scheme("float8_e4m3fn"),
    ]
    model = Branches(nt.FakeQuantize(nq.MinMaxObserver(scheme)) for scheme in schemes)
    model += [nt.LearnableFakeQuantize(nq.Scheme("uint4", axis=1))]
    model += [Calls(nq.QParams("int8", 0.01, 3)), Calls(schemes[2]), Calls(schemes[3])]
    model(x)
    run, nodes = exported(model, x, dynamic=False)
    assert_equal(run(1.5 * x.flip(0)), model(1.5 * x.flip(0)))
    assert nodes["QuantizeLinear"] == nodes["DequantizeLinear"] == len(model)


@pytest.mark.parametrize("kind", ["prepared", "converted"])
def test_a_static_model(kind, exported):
    model = calibrated(Residual(), images())
    model = nt.convert(model) if kind == "converted" else model
    run, nodes = exported(model, images())
    assert_near(run(images(1, 7)), model(images(1, 7)), 2e-3)
    assert nodes["QuantizeLinear"] >= 5
    assert nodes["DequantizeLinear"] >= 11


@pytest.mark.parametrize("activations", [None, "dynamic"])
def test_a_dynamic_model(activations, exported):
    layers = (
        nn.Embedding(70, 600),
        nn.Linear(600, 80),
        nn.Linear(80, 64),
        nn.Linear(64, 64),
        nn.Linear(64, 5),
    )
    weights = {"1": nq.Scheme("int8", axis=0), "3": nq.NF4, "4": nq.MXFP8, "*": INT4}
    model = nt.quantize_model(nn.Sequential(*layers), weights, activations=activations)
    run, nodes = exported(model, tokens())
    assert_near(run(tokens(1, 5)), model(tokens(1, 5)), 2e-3 if activations else 1e-5)
    assert (nodes["QuantizeLinear"], nodes["DequantizeLinear"]) == (
        (4, 8) if activations else (0, 4)
    )


def test_a_relu_before_float8_survives_onnxruntimes_optimizer(exported):
    model, x = nn.Sequential(nn.ReLU(), Calls(nq.QParams("float8_e4m3fn", 0.1))), torch.randn(4, 9)
    assert_equal(exported(model, x, fuses=True)[0](x), model(x))


def test_bags(exported):
    model = nt.quantize_model(nn.EmbeddingBag(70, 32, mode="mean"))
    run, nodes = exported(model, tokens(), dynamic=False)
    assert_near(run(tokens(1)), model(tokens(1)))
    assert nodes["DequantizeLinear"] == 1


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda: Calls(nq.NF4.replace(arithmetic="divide")), "the format nf4"),
        (lambda: Calls(nq.QParams("int8", 0.1, 0.5)), "zero points that are floats"),
        (lambda: Calls(nq.QParams("int8", 0.1, rounding="floor")), "rounding='floor'"),
        (lambda: Calls(nq.MXFP8), "the choice of scales"),
        (lambda: nt.FakeQuantize(nq.MinMaxObserver(nq.Scheme("int8"))), "must see data"),
    ],
)
def test_what_onnx_cannot_express_is_refused(module, message, exported):
    with pytest.raises((ValueError, torch.onnx.OnnxExporterError), match=message):
        exported(module(), torch.randn(2, 64), dynamic=False)
