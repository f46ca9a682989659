"""Other libraries' operators, with their arguments and bits."""

from nbquant import _submodules

__getattr__ = _submodules.on_demand(__name__, "caffe2", "deepspeed", "onnx", "pytorch")
