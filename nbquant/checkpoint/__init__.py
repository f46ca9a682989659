"""Compresses whole checkpoints, without any framework."""

from nbquant.checkpoint._compress import Summary, compress

__all__ = ["Summary", "compress"]
