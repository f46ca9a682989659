"""`PackedLinear`: products of floats and weights that are decoded in registers."""
