"""Other libraries' operators, with their arguments and bits."""

from nbquant._base import submodules

__getattr__ = submodules.on_demand(__name__, "caffe2", "deepspeed", "onnx", "pytorch")
