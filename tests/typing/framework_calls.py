"""Like `calls.py`, for the arrays of other libraries."""

from typing import assert_type

import dask.array
import jax
import jax.numpy as jnp
import numpy as np
import torch

import nbquant as nq


def tensors(x: torch.Tensor, host: np.ndarray, qp: nq.QParams) -> None:
    assert_type(nq.quantize(x, qp), torch.Tensor)
    assert_type(nq.quantize(host, qp, out=x), torch.Tensor)
    assert_type(nq.quantize([x, x], qp), np.ndarray)
    assert_type(nq.dequantize(nq.quantize(x, qp), qp, torch.bfloat16), torch.Tensor)
    assert_type(nq.fake_quantize(x, qp, return_mask=True), tuple[torch.Tensor, torch.Tensor])
    assert_type(nq.embedding_bag(x, "q8_0", host, [0]), torch.Tensor)
    assert_type(nq.torch.fake_quantize(x, qp), torch.Tensor)
    assert_type(nq.dequantize(*nq.quantize_dynamic(x, nq.NF4)), torch.Tensor)
    nq.MinMaxObserver(nq.Scheme(torch.int8, scale_format=torch.float16)).update(x)
    nq.compat.pytorch.quantize_per_tensor(x, 0.1, 0, torch.quint8)
    nq.torch.fake_quantize(host, qp)  # type: ignore[arg-type]
    nq.torch.FakeQuantize(nq.NF4)  # type: ignore[arg-type]


def jax_arrays(x: jax.Array, qp: nq.QParams) -> None:
    assert_type(nq.dequantize(x, qp, jnp.bfloat16), jax.Array)
    assert_type(nq.minmax(x), tuple[jax.Array, jax.Array])
    assert_type(nq.jax.fake_quantize(x, qp), jax.Array)


def dask_arrays(x: dask.array.Array, qp: nq.QParams) -> None:
    assert_type(nq.quantize(x, qp), dask.array.Array)
    assert_type(nq.encode(x, "q4_0"), dask.array.Array)
    nq.MinMaxObserver(nq.NF4).update(x)
