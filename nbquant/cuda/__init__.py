"""The CUDA back end. It has no public names: device arrays reach it through the usual functions."""
