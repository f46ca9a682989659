"""Made layers_version_1.pickle and torch_version_1.pt, which every release must open.

They came from the release of format version 1. Never write them again.
"""

import functools
import pickle
from pathlib import Path

import numpy as np

import nbquant as nq

X = np.sin(np.arange(2 * 6 * 5 * 6, dtype=np.float32)).reshape(2, 6, 5, 6)
CODES = nq.Quantized((X * 100 + 120).astype(np.uint8), nq.QParams("uint8", 0.01, 120))
OUT = nq.QParams("int8", 0.05, -3)


def _weight(*shape):
    codes = (np.arange(np.prod(shape)) * 37 % 256).astype(np.uint8).reshape(shape)
    channels = np.arange(shape[0])
    return nq.Quantized(codes, nq.QParams("uint8", 0.004 + channels / 1e3, 125 + channels, axis=0))


def layers():
    bias = np.float32([1, -2, 0.5, 0, 3, -1])
    return {
        "linear": nq.nn.QLinear(_weight(6, 6), bias, requantization="fbgemm"),
        "dense": nq.nn.QConv2d(_weight(4, 3, 3, 2), padding="same", groups=2, dilation=(1, 2)),
        "depthwise": nq.nn.QConv2d(
            _weight(6, 1, 2, 2),
            np.int32(bias * 99),
            groups=6,
            layout="NHWC",
            requantization="fixed_point_double",
        ),
    }


def public_functions():
    """A partial function, as a worker or a dataset holds one, is pickled by its name."""
    return {
        name: functools.partial(value)
        for name, value in vars(nq).items()
        if name in nq.__all__ and callable(value)
    }


def modules():
    from nbquant.torch import FakeQuantize, LearnableFakeQuantize

    groups = nq.Scheme("uint4", block=3, scale_format="float16")
    return {
        "min-max": FakeQuantize(nq.MinMaxObserver(nq.Scheme("int4", axis=1))),
        "average": FakeQuantize(nq.MovingAverageObserver(nq.Scheme("int4"), 0.5), quant_delay=1),
        "histogram": FakeQuantize(nq.HistogramObserver(nq.Scheme("uint8"), 16)),
        "learned": LearnableFakeQuantize(groups, grad_factor=0.5),
        "learned, two levels": LearnableFakeQuantize(nq.NVFP4.replace(block=3)),
    }


if __name__ == "__main__":
    import torch

    # A layer that has run also holds the output stage of its latest call.
    used = {name: (layer, layer(CODES, OUT).codes) for name, layer in layers().items()}
    content = pickle.dumps({"layers": used, "functions": public_functions()})
    Path(__file__).with_name("layers_version_1.pickle").write_bytes(content)

    trained, x = modules(), torch.from_numpy(X)
    for module in trained.values():
        module(x), module(2 * x)
    content = {
        name: (module.eval(), module.state_dict(), module(x).detach())
        for name, module in trained.items()
    }
    torch.save(content | {"unused": modules()}, Path(__file__).with_name("torch_version_1.pt"))
