"""Integer quantization beside torch, `torch.compile` and onnxruntime."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numba
import numpy as np

import nbquant as nq
from benchmarks.data import SHAPE, as_torch, normal
from benchmarks.harness import Call, Case, Contest


def cases() -> Iterator[Case]:
    yield Case("quantize per tensor", 1, partial(quantize, None))
    yield Case("quantize per channel, first axis", 2.5, partial(quantize, 0))
    yield Case("quantize per channel, last axis", 2.5, partial(quantize, 1))
    yield Case("dequantize", 1.2, dequantize)
    for dtype in ("float32", "float16", "bfloat16"):
        yield Case(f"fake-quantize per channel, {dtype}", 1, partial(fake_quantize, dtype))
    yield Case("fake-quantize with mask", 15, fake_quantize_with_mask)
    yield Case("learnable backward", 10, learnable_backward)
    yield Case("min-max", 1.5, minmax)
    yield Case("histogram observer update", 5, histogram)
    yield Case("dynamic int4 fake-quantize, groups of 128", 2, dynamic_groups)
    yield Case("fake-quantize of 1,024 values", 1, call_overhead)


def _qparams(axis: int | None) -> nq.QParams:
    return nq.choose_qparams(normal(), nq.Scheme("uint8", axis=axis))


def _onnxruntime(operator: str, x: np.ndarray, qp: nq.QParams) -> Call:
    import onnxruntime
    from onnx import helper, numpy_helper

    dtypes = (x.dtype, np.dtype(np.float32 if x.dtype == np.uint8 else np.uint8))
    source, result = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), SHAPE)
        for name, dtype in zip("xy", dtypes, strict=True)
    )
    constants = [
        numpy_helper.from_array(qp.scale, "scale"),
        numpy_helper.from_array(qp.zero_point.astype(np.uint8), "zero"),
    ]
    node = helper.make_node(operator, ["x", "scale", "zero"], ["y"], axis=qp.axis or 0)
    graph = helper.make_graph([node], operator, [source], [result], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = numba.config.NUMBA_NUM_THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return partial(session.run, None, {"x": x})


def _torch_quantize(qp: nq.QParams) -> Call:
    import torch

    x = as_torch(normal())
    if qp.axis is None:
        scale, zero = float(qp.scale), int(qp.zero_point)
        return partial(torch.quantize_per_tensor, x, scale, zero, torch.quint8)
    scale, zero = as_torch(qp.scale).double(), as_torch(qp.zero_point).long()
    return partial(torch.quantize_per_channel, x, scale, zero, qp.axis, torch.quint8)


def quantize(axis: int | None) -> Contest:
    x, qp = normal(), _qparams(axis)
    peers = {"torch": _torch_quantize(qp), "onnxruntime": _onnxruntime("QuantizeLinear", x, qp)}
    return Contest(partial(nq.quantize, x, qp), peers)


def dequantize() -> Contest:
    qp = _qparams(None)
    q, quantized = nq.quantize(normal(), qp), _torch_quantize(qp)()
    peers = {"torch": quantized.dequantize, "onnxruntime": _onnxruntime("DequantizeLinear", q, qp)}
    return Contest(partial(nq.dequantize, q, qp), peers)


def fake_quantize(dtype: str) -> Contest:
    import torch

    def formula(x: Any, scale: Any, zero: Any) -> Any:
        codes = torch.clamp(torch.round(x.float() * (1 / scale)) + zero, 0, 255)
        return ((codes - zero) * scale).to(x.dtype)

    x, qp = normal(SHAPE, dtype), _qparams(0)
    tensor, scale, zero = map(as_torch, (x, qp.scale, qp.zero_point))
    peers = {
        "torch": partial(torch.fake_quantize_per_channel_affine, tensor, scale, zero, 0, 0, 255),
        "torch.compile": partial(torch.compile(formula), tensor, scale[:, None], zero[:, None]),
    }
    return Contest(partial(nq.fake_quantize, x, qp), peers)


def fake_quantize_with_mask() -> Contest:
    import torch

    x, qp = normal(), _qparams(None)
    operator = torch.ops.aten.fake_quantize_per_tensor_affine_cachemask
    peer = partial(operator, as_torch(x), float(qp.scale), int(qp.zero_point), 0, 255)
    return Contest(partial(nq.fake_quantize, x, qp, return_mask=True), {"torch": peer})


def learnable_backward() -> Contest:
    import torch

    x, dy, qp = normal(), normal(seed=1), _qparams(None)
    scale, zero = (as_torch(p).float().reshape(1) for p in (qp.scale, qp.zero_point))
    operator = torch.ops.aten._fake_quantize_learnable_per_tensor_affine_backward
    peer = partial(operator, as_torch(dy), as_torch(x), scale, zero, 0, 255, 1.0)
    return Contest(partial(nq.learnable_backward, dy, x, qp), {"torch": peer})


def minmax() -> Contest:
    return Contest(partial(nq.minmax, normal()), {"torch": as_torch(normal()).aminmax})


def histogram() -> Contest:
    from torch.ao.quantization import HistogramObserver

    ours = nq.HistogramObserver(nq.Scheme("uint8"))
    peer = partial(HistogramObserver(), as_torch(normal()))
    return Contest(partial(ours.update, normal()), {"torch": peer})


def dynamic_groups() -> Contest:
    import torch

    def formula(x: Any) -> Any:
        groups = x.view(-1, 128)
        scale = (groups.abs().amax(1, keepdim=True) / 7.5).clamp(min=2**-23)
        return (torch.round(groups / scale).clamp(-8, 7) * scale).view(x.shape)

    x, scheme = normal(), nq.Scheme("int4", "symmetric", block=128)
    peers = {
        "torch": partial(formula, as_torch(x)),
        "torch.compile": partial(torch.compile(formula), as_torch(x)),
    }
    return Contest(partial(nq.fake_quantize_dynamic, x, scheme), peers)


def call_overhead() -> Contest:
    import torch

    x, qp = normal((1024,)), nq.QParams("uint8", 0.03, 128)
    peer = partial(torch.fake_quantize_per_tensor_affine, as_torch(x), 0.03, 128, 0, 255)
    return Contest(partial(nq.fake_quantize, x, qp), {"torch": peer})
