"""Float, block and row-wise formats beside the libraries that own them."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import nbquant as nq
from benchmarks.data import as_torch, normal
from benchmarks.harness import Call, Case, Contest

_TORCH_NAMES = {"rowwise8": "byte", "rowwise4": "4bit"}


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
    yield Case("float8 quantize", 3, float8)
    yield Case("MXFP4 with packing", 20, mxfp4)
    yield Case("NVFP4 with packing", 20, nvfp4)
    yield Case("NF4 with packing", 30, nf4)
    for layout in ("q4_0", "q8_0"):
        yield Case(f"GGUF {layout} encode", 20, partial(gguf_encode, layout))


def _torch_rowwise(layout: str, operator: str, *arrays: np.ndarray) -> dict[str, Call]:
    import torch

    function = getattr(torch.ops.quantized, f"embedding_bag_{_TORCH_NAMES[layout]}_{operator}")
    return {"torch": partial(function, *map(as_torch, arrays))}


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


def float8() -> Contest:
    import torch

    qp = nq.QParams("float8_e4m3fn", 0.01)
    peer = partial(as_torch(normal()).to, torch.float8_e4m3fn)
    return Contest(partial(nq.quantize, normal(), qp), {"torch": peer})


def _packed(scheme: nq.Scheme) -> Call:
    x = normal()

    def call() -> object:
        codes, qp = nq.quantize_dynamic(x, scheme)
        return nq.pack(codes, 4), qp.stored_scale

    return call


def mxfp4() -> Contest:
    import torch
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    peer = partial(to_mx, as_torch(normal()), torch.float4_e2m1fn_x2, 32)
    return Contest(_packed(nq.MXFP4), {"torchao": peer})


def nvfp4() -> Contest:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    x = as_torch(normal())

    def peer() -> object:
        return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))

    return Contest(_packed(nq.NVFP4), {"torchao": peer})


def nf4() -> Contest:
    from bitsandbytes.functional import quantize_4bit

    peer = partial(quantize_4bit, as_torch(normal()), blocksize=64, quant_type="nf4")
    return Contest(_packed(nq.NF4), {"bitsandbytes": peer})


def gguf_encode(layout: str) -> Contest:
    import gguf

    peer = partial(gguf.quants.quantize, normal(), gguf.GGMLQuantizationType[layout.upper()])
    return Contest(partial(nq.encode, normal(), layout), {"gguf-py": peer})
