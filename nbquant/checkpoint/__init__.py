"""Compresses whole checkpoints, without any framework."""

from nbquant._base import public as _public
from nbquant.checkpoint._compress import compress
from nbquant.checkpoint._summary import Summary

__all__ = ["Summary", "compress"]

_public.publish(__name__)
