"""Compresses whole checkpoints, with NumPy and nbquant's public functions alone."""

from nbquant.checkpoint._compress import Summary, compress

__all__ = ["Summary", "compress"]
