"""Compresses and scores whole checkpoints. Only what runs a model on text needs torch."""

from nbquant._base import public as _public
from nbquant.checkpoint._compress import compress
from nbquant.checkpoint._evaluate import evaluate
from nbquant.checkpoint._scores import Evaluation, Score
from nbquant.checkpoint._summary import Summary

__all__ = ["Evaluation", "Score", "Summary", "compress", "evaluate"]

_public.publish(__name__)
