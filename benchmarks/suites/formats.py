"""Float, block and row-wise formats beside the libraries that own them."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import nbquant as nq
from benchmarks import ggml
from benchmarks.checks import same
from benchmarks.compiled import compiled
from benchmarks.data import as_torch, normal
from benchmarks.harness import Call, Case, Contest, Peer

_TORCH_NAMES = {"rowwise8": "byte", "rowwise4": "4bit"}
_FLOAT8_SCALE = 0.01


def cases() -> Iterator[Case]:
    for layout in _TORCH_NAMES:
        yield Case(f"{layout} encode", 1, partial(rowwise_encode, layout))
        yield Case(f"{layout} decode", 1, partial(rowwise_decode, layout))
        yield Case(
            f"{layout} embedding bag, 4,096 wide", 1, partial(bags, layout, (1024, 4096), 64)
        )
        yield Case(
            f"{layout} embedding bag, 128 wide", 1, partial(bags, layout, (500_000, 128), 2048)
        )
    yield Case("float8 quantize, beside a cast", 3, float8_beside_cast)
    yield Case("float8 quantize", 1, float8)
    yield Case("MXFP4 with packing", 1, mxfp4, {"torchao": 20})
    yield Case("NVFP4 with packing", 1, nvfp4, {"torchao": 20})
    yield Case("NF4 with packing", 1, nf4, {"bitsandbytes": 30})
    for layout in ("q4_0", "q8_0", "q4_1", "q5_0", "q5_1", "mxfp4"):
        target = 4 if layout == "q4_0" else 1
        yield Case(f"GGUF {layout} encode", target, partial(gguf_encode, layout))
    for layout in ("q4_0", "q8_0"):
        yield Case(f"GGUF {layout} decode", 1, partial(gguf_decode, layout))


def _torch_rowwise(layout: str, operator: str, *arrays: np.ndarray) -> dict[str, Peer]:
    import torch

    function = getattr(torch.ops.quantized, f"embedding_bag_{_TORCH_NAMES[layout]}_{operator}")
    return {"torch": Peer(partial(function, *map(as_torch, arrays)), same)}


def rowwise_encode(layout: str) -> Contest:
    return Contest(
        partial(nq.encode, normal(), layout), _torch_rowwise(layout, "prepack", normal())
    )


def rowwise_decode(layout: str) -> Contest:
    data = nq.encode(normal(), layout)
    return Contest(partial(nq.decode, data, layout), _torch_rowwise(layout, "unpack", data))


def bags(layout: str, shape: tuple[int, int], count: int) -> Contest:
    """`count` bags of 32 random rows."""
    data = nq.encode(normal(shape), layout)
    indices = np.random.default_rng(0).integers(0, shape[0], 32 * count)
    offsets = np.arange(0, indices.size, 32)
    peers = _torch_rowwise(layout, "rowwise_offsets", data, indices, offsets)
    return Contest(partial(nq.embedding_bag, data, layout, indices, offsets), peers)


def _float8(peers: dict[str, Peer]) -> Contest:
    qp = nq.QParams("float8_e4m3fn", _FLOAT8_SCALE)
    return Contest(partial(nq.quantize, normal(), qp), peers)


def _scaled_for_float8(x: Any) -> Any:
    return (x / _FLOAT8_SCALE).clamp(-448, 448)


def float8_beside_cast() -> Contest:
    """The cast is handed values that are already scaled and saturated, so it has less to do."""
    import torch

    scaled = _scaled_for_float8(as_torch(normal()))
    return _float8({"torch": Peer(partial(scaled.to, torch.float8_e4m3fn), same)})


def float8() -> Contest:
    import torch

    def formula(x: Any) -> Any:
        return _scaled_for_float8(x).to(torch.float8_e4m3fn)

    return _float8({"torch.compile": Peer(compiled(formula, as_torch(normal())), same)})


def _packed(scheme: nq.Scheme) -> Call:
    x = normal()

    def call() -> object:
        codes, qp = nq.quantize_dynamic(x, scheme)
        return qp.stored_scale, nq.pack(codes, 4)

    return call


def _pack_in_torch(codes: Any, rows: int) -> Any:
    codes = codes.byte()
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(rows, -1)


def _e2m1_codes(scaled: Any) -> Any:
    """Counts the boundaries that a value has passed. A tie goes to the even code."""
    passed = [scaled.abs() > boundary for boundary in (0.25, 1.25, 2.5, 5)]
    passed += [scaled.abs() >= boundary for boundary in (0.75, 1.75, 3.5)]
    return sum(mask.float() for mask in passed) + 8 * (scaled < 0).float()


def mxfp4() -> Contest:
    """Inductor has no C++ type for torchao's E8M0 scales, so the compiled peer is a formula."""
    import torch
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    def formula(x: Any) -> Any:
        blocks = x.view(-1, 32)
        exponent = ((blocks.abs().amax(1, keepdim=True).view(torch.int32) >> 23) - 2).clamp(min=0)
        codes = _e2m1_codes(blocks * (254 - exponent << 23).view(torch.float32))
        return exponent.byte().view(len(x), -1), _pack_in_torch(codes, len(x))

    def check_bytes(ours: Any, theirs: Any) -> None:
        same([part.view(np.uint8) for part in ours], theirs)

    x = as_torch(normal())
    peers = {
        "torchao": Peer(partial(to_mx, x, torch.float4_e2m1fn_x2, 32), same),
        "torch.compile": Peer(compiled(formula, x), check_bytes),
    }
    return Contest(_packed(nq.MXFP4), peers)


def nvfp4() -> Contest:
    """The formula is there because it compiles to a faster kernel than torchao's code does."""
    import torch
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    def function(x: Any) -> Any:
        return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))

    def formula(x: Any) -> Any:
        blocks, outer = x.view(-1, 16), per_tensor_amax_to_scale(x.abs().max())
        scale = (blocks.abs().amax(1, keepdim=True) / 6 / outer).clamp(2**-6, 448)
        scale = scale.to(torch.float8_e4m3fn)
        codes = _e2m1_codes(blocks * (1 / outer / scale.float()))
        return scale.view(len(x), -1), _pack_in_torch(codes, len(x))

    x = as_torch(normal())
    peers = {
        "torchao": Peer(partial(function, x), same),
        "torchao, compiled": Peer(compiled(function, x), same),
        "torch.compile": Peer(compiled(formula, x), same),
    }
    return Contest(_packed(nq.NVFP4), peers)


def nf4() -> Contest:
    """On the CPU bitsandbytes is eager torch code, in an operator that the compiler cannot enter.

    So the compiled peer is a formula. It counts boundaries, as `bucketize` would run eagerly too.
    """
    # On import it would ask the Hub, through this package, for a kernel that is not timed here.
    sys.modules.setdefault("kernels", None)
    from bitsandbytes.functional import get_4bit_type, quantize_4bit

    levels = get_4bit_type("nf4", "cpu")
    boundaries = ((levels[:-1] + levels[1:]) / 2).tolist()

    def formula(x: Any) -> Any:
        blocks = x.view(-1, 64)
        scale = blocks.abs().amax(1, keepdim=True)
        scaled = blocks * (1 / scale.clamp(min=1e-38))
        codes = sum((scaled > boundary).float() for boundary in boundaries)
        return scale.view(len(x), -1), _pack_in_torch(codes, len(x))

    def check_bitsandbytes(ours: Any, theirs: Any) -> None:
        """It flattens, and puts the first code in the high nibble."""
        (scale, packed), (data, state) = ours, theirs
        same((scale.ravel(), packed.ravel()), (state.absmax, data >> 4 | data << 4))

    x = as_torch(normal())
    library = partial(quantize_4bit, x, blocksize=64, quant_type="nf4")
    peers = {
        "bitsandbytes": Peer(library, check_bitsandbytes),
        "torch.compile": Peer(compiled(formula, x), same),
    }
    return Contest(_packed(nq.NF4), peers)


def gguf_encode(layout: str) -> Contest:
    peer = Peer(partial(ggml.encode, normal(), layout), same)
    return Contest(partial(nq.encode, normal(), layout), {"ggml": peer})


def gguf_decode(layout: str) -> Contest:
    data = ggml.encode(normal(), layout)
    peer = Peer(partial(ggml.decode, data, layout), same)
    return Contest(partial(nq.decode, data, layout), {"ggml": peer})
