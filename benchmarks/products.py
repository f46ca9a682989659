"""`PackedLinear` beside its peers: `python -m benchmarks.products`."""

import argparse
import re
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np

import nbquant as nq
from benchmarks import machine
from benchmarks.checks import close
from benchmarks.commands import print_row
from benchmarks.data import as_torch, normal
from benchmarks.harness import Call, Case, Contest, Peer, measure
from benchmarks.suites.bandwidth import read_loop
from benchmarks.tables import ratio_text
from nbquant.nn import PackedLinear

ONNX, INT4, INT8, FLOAT, READ = "onnxruntime", "torch int4", "torch int8", "float32", "a read"
#: Outputs, inputs, and the size of a group.
_LAYERS = ((576, 1536, 64), (4096, 4096, 32), (4096, 4096, 128), (4096, 14336, 128))
_ROWS = (1, 4, 32, 128)
#: By the rows and the activations, beside onnxruntime.
_TARGETS = {(1, "int8"): 1.3, (1, None): 1.3, (128, "int8"): 1, (128, None): 0.9}
_READ_TARGET = 0.85
#: Many times any cache.
_FAR_BYTES = 512 << 20
_FORMATS = {
    "int2": nq.Scheme("int2", block=64),
    "int3": nq.Scheme("int3", block=64),
    "int4": nq.Scheme("int4", block=128),
    "int8": nq.Scheme("int8", "symmetric", axis=0),
    "fp8": nq.Scheme("float8_e4m3fn", axis=0),
    "MXFP4": nq.MXFP4,
    "NVFP4": nq.NVFP4,
    "NF4": nq.NF4,
} | {name: name for name in ("q4_0", "q8_0", "q2_k", "q4_k", "q6_k", "iq4_xs")}


def _int4(outputs: int, inputs: int, group: int) -> nq.Quantized:
    scheme = nq.Scheme("int4", "symmetric", block=group)
    return nq.quantize_dynamic(normal((outputs, inputs)), scheme)


def _onnxruntime(weights: Sequence[nq.Packed], x: np.ndarray, activations: Any) -> Call:
    """One graph, with a `MatMulNBits` for each weight."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    (outputs, inputs), group = weights[0].shape, weights[0].qparams.block
    options = {"K": inputs, "N": outputs, "bits": 4, "block_size": group}
    options |= {"accuracy_level": 4 if activations else 1, "domain": "com.microsoft"}
    nodes, constants = [], []
    for i, weight in enumerate(weights):
        data = (weight.data ^ 0x88).reshape(outputs, -1, group // 2)
        nodes.append(helper.make_node("MatMulNBits", ["x", f"w{i}", f"s{i}"], [f"y{i}"], **options))
        constants += map(numpy_helper.from_array, (data, weight.qparams.scale), (f"w{i}", f"s{i}"))
    source, *results = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        for name in ("x", *(node.output[0] for node in nodes))
    )
    graph = helper.make_graph(nodes, "products", [source], results, constants)
    sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=sets, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = numba.config.NUMBA_NUM_THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return partial(session.run, None, {"x": x})


def _torch_int4(weight: nq.Quantized, x: np.ndarray) -> Call:
    """It is vectorized only for bfloat16, in which it takes its inputs and its scales."""
    import torch

    packed = torch._convert_weight_to_int4pack_for_cpu(as_torch(weight.codes + 8).int(), 1)
    scale = as_torch(weight.qparams.scale).T
    numbers = torch.stack([scale, torch.zeros_like(scale)], -1).bfloat16().contiguous()
    arguments = as_torch(x).bfloat16(), packed, weight.qparams.block, numbers
    return partial(torch._weight_int4pack_mm_for_cpu, *arguments)


def _torch_int8(w: np.ndarray, x: np.ndarray, activations: Any) -> Call:
    """A weight of eight bits with a scale for each row: dynamic, or else with bfloat16 inputs."""
    import torch

    codes, qparams = nq.quantize_dynamic(w, nq.Scheme("int8", "symmetric", axis=0))
    codes, scale = as_torch(codes), as_torch(qparams.scale)
    if not activations:
        return partial(torch._weight_int8pack_mm, as_torch(x).bfloat16(), codes, scale.bfloat16())
    zeros = torch.zeros(len(w), dtype=torch.int64)
    weight = torch._make_per_channel_quantized_tensor(codes, scale.double(), zeros, 0)
    packed = torch.ops.quantized.linear_prepack(weight, None)
    return partial(torch.ops.quantized.linear_dynamic, as_torch(x), packed, True)


def _float32(w: np.ndarray, x: np.ndarray) -> Call:
    import torch

    return partial(torch.nn.functional.linear, as_torch(x), as_torch(w))


def _read(size: int) -> Call:
    return partial(read_loop(), np.ones(size // 4, np.int32))


def _peer(call: Call, inputs: int, error: float) -> Peer:
    """`error` is a share of an output's standard deviation, the root of its number of products."""
    check = close(noise=error * inputs**0.5)
    return Peer(call, lambda ours, y: check(ours, y.float() if hasattr(y, "detach") else y))


def beside_peers(layer: tuple[int, int, int], rows: int, activations: Any) -> Contest:
    weight, x = _int4(*layer), normal((rows, layer[1]), seed=1)
    w, peer = nq.dequantize(*weight), partial(_peer, inputs=layer[1])
    peers = {
        ONNX: peer(
            _onnxruntime([weight.pack()], x, activations), error=0.01 if activations else 1e-4
        ),
        INT4: peer(_torch_int4(weight, x), error=0.1),
        INT8: peer(_torch_int8(w, x, activations), error=0.2),
        FLOAT: peer(_float32(w, x), error=0.05 if activations else 1e-4),
    }
    ours = PackedLinear(weight, activations=activations)
    return Contest(partial(ours, x), peers | {READ: _read(ours.nbytes)})


def far_beyond_the_cache(layer: tuple[int, int, int], rows: int, activations: Any) -> Contest:
    """Many layers, one after another, beside one read of as many bytes."""
    packed, x = _int4(*layer).pack(), normal((rows, layer[1]), seed=1)
    copies = _FAR_BYTES // packed.nbytes
    # onnxruntime would hold equal weights only once.
    rolled = (np.roll(packed.data, shift) for shift in range(copies))
    weights = [nq.Packed(data, packed.shape, packed.qparams) for data in rolled]
    layers = [PackedLinear(weight, activations=activations) for weight in weights]
    onnx = _onnxruntime(weights, x, activations)
    peers = {
        ONNX: _peer(onnx, layer[1], 0.01 if activations else 1e-4),
        READ: _read(copies * packed.nbytes),
    }
    return Contest(lambda: [each(x) for each in layers], peers)


def in_format(kind: Any, rows: int, activations: Any) -> Contest:
    w, x = normal((4096, 4096)), normal((rows, 4096), seed=1)
    weight = (nq.encode(w, kind), kind) if isinstance(kind, str) else nq.quantize_dynamic(w, kind)
    values = nq.decode(*weight) if isinstance(kind, str) else nq.dequantize(*weight)
    peer = _peer(_float32(values, x), 4096, 0.06 if activations else 1e-4)
    return Contest(partial(PackedLinear(weight, activations=activations), x), {FLOAT: peer})


def cases() -> Iterator[tuple[str, Case]]:
    """Each with the name of its table. A case's name is its first cells."""
    for table, prepare, counts in (
        ("peers", beside_peers, _ROWS),
        ("memory", far_beyond_the_cache, _ROWS[:2]),
    ):
        for activations in "int8", None:
            for layer in _LAYERS:
                for rows in counts:
                    name = "{} x {}, groups of {} | {} | {}"
                    name = name.format(*layer, activations or "float", rows)
                    targets = {ONNX: _TARGETS.get((rows, activations), 0) * (table == "peers")}
                    targets[READ] = _READ_TARGET * (rows == 1 and table == "memory")
                    yield table, Case(name, 0, partial(prepare, layer, rows, activations), targets)
    for name, kind in _FORMATS.items():
        is_integer = name.startswith(("int", "q"))
        for activations in ("int8", None) if is_integer else (None,):
            label = f"{name} | {activations or 'float'} | 1"
            yield "formats", Case(label, 0, partial(in_format, kind, 1, activations))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.products", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help='a regex for "table: case"')
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    machine.match_torch_threads()
    print(machine.details(machine.describe(False)))
    latest = None
    for table, case in cases():
        if not re.search(options.filter, f"{table}: {case.name}"):
            continue
        result = measure(case, options.rounds)
        if table != latest:
            print()
            print_row("Weight", "Inputs", "Rows", "ms", *result.ratios)
            print("|---|---" + "|--:" * (2 + len(result.ratios)) + "|")
        ratios = (
            ("**{}**" if ratio < case.peer_targets.get(peer, 0) else "{}").format(ratio_text(ratio))
            for peer, ratio in result.ratios.items()
        )
        print_row(case.name, f"{1e3 * result.seconds['nbquant']:.3g}", *ratios)
        latest = table


if __name__ == "__main__":
    main()
