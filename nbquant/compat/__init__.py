"""Other libraries' operators, with their arguments and bits."""

import typing as _typing

from nbquant._base import submodules

if _typing.TYPE_CHECKING:
    from nbquant.compat import caffe2 as caffe2
    from nbquant.compat import deepspeed as deepspeed
    from nbquant.compat import onnx as onnx
    from nbquant.compat import pytorch as pytorch
else:
    __getattr__ = submodules.on_demand(__name__, "caffe2", "deepspeed", "onnx", "pytorch")
