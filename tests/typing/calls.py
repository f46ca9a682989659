"""Calls that mypy must accept, and calls that it must refuse. `make lint` checks it; nothing runs.

A wrong call ignores the error that it should cause, and mypy reports an ignore that is not needed.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar, assert_type

import ml_dtypes
import numpy as np
import numpy.typing as npt

import nbquant as nq

Pair = tuple[np.ndarray, np.ndarray]
Triple = tuple[np.ndarray, np.ndarray, np.ndarray]


def numpy_results_claim_no_dtype(x: npt.NDArray[np.float32], qp: nq.QParams, flag: bool) -> None:
    assert_type(nq.quantize(x, qp), np.ndarray)
    assert_type(nq.quantize(x=x, qp=qp, seed=1, out=np.empty(3, np.int8)), np.ndarray)
    assert_type(nq.dequantize(nq.quantize(x, qp), qp, "float16"), np.ndarray)
    assert_type(nq.dequantize(x, qp, ml_dtypes.bfloat16), np.ndarray)
    assert_type(nq.fake_quantize(x, qp), np.ndarray)
    assert_type(nq.fake_quantize(x, qp, return_mask=True), Pair)
    assert_type(nq.fake_quantize(x, qp, return_mask=flag), np.ndarray | Pair)
    assert_type(nq.apply_mask(x, nq.gradient_mask(x, qp)), np.ndarray)
    assert_type(nq.fake_quantize_backward(x, x, qp), np.ndarray)
    assert_type(nq.learnable_backward(x, x, qp), Triple)
    assert_type(nq.minmax(x, block=(1, None)), Pair)
    assert_type(nq.fake_quantize_dynamic(x, nq.MXFP4), np.ndarray)
    assert_type(nq.hadamard(x, 32, seed=1, inverse=flag), np.ndarray)
    assert_type(nq.unpack(nq.pack(x, 4), 4, 8), np.ndarray)
    assert_type(nq.decode(nq.encode(x, "Q4_0"), nq.LAYOUTS[0], dtype=np.float16), np.ndarray)
    assert_type(nq.embedding_bag(x, "rowwise8", [0, 1], range(2), "mean"), np.ndarray)
    assert_type(nq.nn.conv2d(x, x, padding="same", layout="NHWC"), np.ndarray)
    assert_type(nq.nn.conv2d_backward(x, x, x, padding=((0, 1), 2)), Triple)
    assert_type(nq.compat.caffe2.float_to_fused_8bit_rowwise_quantized(x), np.ndarray)
    assert_type(nq.compat.deepspeed.ds_quantize(x, 1, 8), np.ndarray)
    assert_type(nq.compat.pytorch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255), np.ndarray)
    assert_type(nq.compat.onnx.quantize_linear(x, np.float32(1), output_dtype=3), np.ndarray)


def numbers_and_lists(x: np.ndarray, row: Sequence[float], unknown: Any, qp: nq.QParams) -> None:
    assert_type(nq.quantize(1, qp), np.ndarray)
    assert_type(nq.quantize(np.float32(1), qp), np.ndarray)
    assert_type(nq.quantize([[[1.0, 2]]], qp), np.ndarray)
    assert_type(nq.quantize((x, x), qp), np.ndarray)
    assert_type(nq.quantize(deque([x]), qp), np.ndarray)
    assert_type(nq.quantize(row, qp), np.ndarray)
    assert_type(nq.quantize(range(3), qp), np.ndarray)
    assert_type(nq.quantize(unknown, qp), Any)


class GpuArray:
    """What CuPy's arrays offer."""

    __cuda_array_interface__: dict[str, Any]


def gpu_arrays(x: GpuArray, qp: nq.QParams) -> None:
    assert_type(nq.quantize(x, qp), GpuArray)


class Frame:
    """What the containers of pandas and xarray offer."""

    __hash__: ClassVar[None]  # type: ignore[assignment]

    def __array__(self) -> np.ndarray:
        return np.ones(1)


def containers(x: Frame, qp: nq.QParams) -> None:
    assert_type(nq.quantize(x, qp), np.ndarray)


def values(x: np.ndarray, q: nq.Quantized, format: nq.Format, observer: nq.Observer) -> None:
    scheme = nq.Scheme(format, "symmetric", block=32, scale_format=np.float16, rounding="floor")
    assert_type(scheme.replace(block=16, scale_format=scheme.scale_format), nq.Scheme)
    assert_type(scheme.format, nq.Format)
    assert_type(nq.choose_qparams(x, scheme), nq.QParams)
    assert_type(observer.update(x).qparams(), nq.QParams)
    assert_type(nq.HistogramObserver(scheme, method="entropy").update([1.0]), nq.HistogramObserver)
    assert_type(nq.nn.QLinear(q, x, requantization="fbgemm")(q, q.qparams), nq.Quantized)
    assert_type(nq.nn.qadd(q, q, q.qparams), nq.Quantized)
    assert_type(nq.checkpoint.compress("in", "out", group_size="channel").scheme, nq.Scheme | Any)


def codes(x: np.ndarray, scheme: nq.Scheme) -> None:
    q = nq.quantize_dynamic(x, scheme)
    assert_type(q.codes, np.ndarray)
    assert_type(nq.dequantize(*q), np.ndarray)
    assert_type(nq.nn.QLinear(q)(q), np.ndarray)
    assert_type(nq.nn.qrelu(nq.nn.qadd(q, q, q.qparams)), nq.Quantized[np.ndarray])


def calibration(x: np.ndarray, scheme: nq.Scheme) -> None:
    stats = nq.InputObserver(hessian=True).update(x)
    assert_type(stats.merge(stats), nq.InputObserver)
    qp = nq.choose_qparams(x, scheme, importance=stats.importance)
    assert_type(nq.quantize(x, qp, hessian=stats), np.ndarray)
    assert_type(nq.quantize_dynamic(x, scheme, importance=[1.0], hessian=x).codes, np.ndarray)
    assert_type(nq.encode(x, "q4_k", hessian=stats.hessian), np.ndarray)
    nq.quantize(x, qp, hessian=nq.MinMaxObserver(scheme))  # type: ignore[arg-type]
    nq.choose_qparams(x, scheme, importance=stats)  # type: ignore[arg-type]


def wrong_names() -> None:
    _ = nq.MXFP16  # type: ignore[attr-defined]
    _ = nq.nn.QLinaer  # type: ignore[attr-defined]
    _ = nq.torch.FakeQuantise  # type: ignore[attr-defined]
    _ = nq.compat.onxx  # type: ignore[attr-defined]
    _ = nq.compat.onnx.quantise_linear  # type: ignore[attr-defined]


def wrong_arrays(x: np.ndarray, qp: nq.QParams) -> None:
    nq.quantize("text", qp)  # type: ignore[arg-type]
    nq.quantize(None, qp)  # type: ignore[arg-type]
    nq.quantize(qp, qp)  # type: ignore[arg-type]
    nq.quantize(x, nq.MXFP4)  # type: ignore[arg-type]
    nq.quantize(x, qp, out=[0])  # type: ignore[arg-type]
    nq.fake_quantize("text", qp)  # type: ignore[arg-type]
    nq.choose_qparams({"x": x}, nq.NF4)  # type: ignore[arg-type]
    nq.MinMaxObserver(nq.NF4).update("text")  # type: ignore[arg-type]
    nq.quantize(x, qp).numpy()  # type: ignore[attr-defined]


def wrong_options(x: np.ndarray, q: nq.Quantized, scheme: nq.Scheme) -> None:
    nq.Scheme("int8", rounding="nearst")  # type: ignore[arg-type]
    nq.Scheme("int8", "symetric")  # type: ignore[arg-type]
    nq.Scheme("int8", arithmetic="division")  # type: ignore[arg-type]
    nq.Scheme("int8", scale_format="e8m0")  # type: ignore[arg-type]
    nq.Scheme("int8", scale_rule="round")  # type: ignore[arg-type]
    nq.Scheme("int8", blok=16)  # type: ignore[call-arg]
    scheme.replace(blok=16)  # type: ignore[call-arg]
    scheme.replace(rounding="nearst")  # type: ignore[arg-type]
    nq.Float(4, 3, specials="fnu")  # type: ignore[arg-type]
    nq.dequantize(x, q.qparams, "flaot32")  # type: ignore[arg-type]
    nq.encode(x, "q4_o")  # type: ignore[arg-type]
    nq.decode(x, "rowwise")  # type: ignore[arg-type]
    nq.embedding_bag(x, "q8_0", [0], [0], "max")  # type: ignore[arg-type]
    nq.HistogramObserver(scheme, method="kl")  # type: ignore[arg-type]
    nq.MovingAverageObserver(scheme, momentum=0.1)  # type: ignore[call-arg]
    nq.nn.QLinear(q, requantization="onnx")  # type: ignore[arg-type]
    nq.nn.QConv2d(q, padding="full")  # type: ignore[arg-type]
    nq.nn.qmax_pool2d(q, layout="NWHC")  # type: ignore[arg-type]
    nq.nn.conv2d(x, x, algorithm="fft")  # type: ignore[arg-type]
    nq.compat.onnx.conv_integer(x, x, stride=[1, 1])  # type: ignore[call-arg]
    nq.compat.onnx.conv_integer(x, x, auto_pad="SAME")  # type: ignore[arg-type]


def numpy_numbers_and_forwarded_options(qp: nq.QParams, rounding: nq.Rounding) -> None:
    nq.Scheme(qp.format, scale_format=qp.scale_format, rounding=rounding)
    nq.quantize([1.0], nq.QParams("int8", [1.0], axis=np.int64(0)), seed=np.int64(3))
    nq.minmax([[1.0]], block=[1, 32])
    nq.scalar_functions("int8").quantize("a", 1.0)  # type: ignore[arg-type]
