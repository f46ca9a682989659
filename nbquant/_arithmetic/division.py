"""Division by a scale, for targets on which a quotient costs many instructions."""

from nbquant._base.dtypes import FLOAT32, INT32
from nbquant._lanes import Lanes, clamp, current_emitter, fma, isfinite, where

#: Between these magnitudes, `moderate_quotient` is exact.
SMALLEST, LARGEST = 2.0**-70, 2.0**120


def moderate_quotient(x: Lanes, scale: Lanes) -> Lanes:
    """`x / scale`, except that a tiny or huge one only keeps its sign, and stays tiny or huge.

    Lanes and loops share the scale's reciprocal. One correction of the product then gives the
    correctly rounded quotient (Brisebarre, Muller and Raina, 2004).
    """
    if current_emitter().has_divider or x.dtype != FLOAT32:
        return x / scale
    # With a scale near 1, nothing overflows or underflows unless the quotient nearly does.
    exponent = clamp(abs(scale).view(INT32) >> 23, 1, 253)
    power = (254 - exponent << 23).view(FLOAT32)
    x, scale = x * power, scale * power
    reciprocal = 1.0 / scale
    product = x * reciprocal
    # In this order, the signs keep that of a zero.
    excess = fma(product, scale, -x)
    return where(isfinite(product), fma(-excess, reciprocal, product), product)
