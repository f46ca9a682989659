"""Products with packed weights, int8 layers with exact sums, and float convolution. CPU only."""

from nbquant._base import public as _public
from nbquant.nn._elementwise import qadd, qrelu
from nbquant.nn._float import conv2d, conv2d_backward
from nbquant.nn._images import to_nchw, to_nhwc
from nbquant.nn._layers import QConv2d, QLinear, qmatmul
from nbquant.nn._packed.layer import PackedLinear
from nbquant.nn._pooling import qavg_pool2d, qmax_pool2d

__all__ = [
    "PackedLinear",
    "QConv2d",
    "QLinear",
    "conv2d",
    "conv2d_backward",
    "qadd",
    "qavg_pool2d",
    "qmatmul",
    "qmax_pool2d",
    "qrelu",
    "to_nchw",
    "to_nhwc",
]

_public.publish(__name__)
