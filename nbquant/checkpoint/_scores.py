"""The result of `evaluate`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Score:
    """How one model fares on the text. A figure is NaN if the model's outputs are not finite.

    - `name`: its path or Hugging Face name, as it was given.
    - `bytes`: the size of its weight files. `bits_per_weight` is that over the source's weights.
    - `perplexity`: of the text's own next tokens.
    - `kl`: the mean over positions of KL(source || model), in nats.
    - `kl_standard_error`: of that mean, with each sample as one observation. NaN for one sample.
    - `top_token_agreement`: the share of positions whose likeliest token is the source's.
    - `not_simulated`: what its config has a runtime quantize besides the weights, of
      `"activations"` and `"KV cache"`. The figures leave out what that loses.

    >>> (score,) = nq.checkpoint.evaluate("model", "model", text="text.txt", samples=2).quantized
    >>> score.kl, score.top_token_agreement
    (0.0, 1.0)
    """

    name: str
    bytes: int
    bits_per_weight: float
    perplexity: float
    kl: float
    kl_standard_error: float
    top_token_agreement: float
    not_simulated: tuple[str, ...] = ()


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found.

    - `source`: the source's `Score`, whose KL is 0.
    - `quantized`: that of each other model, in the order given.
    - `samples`, `sample_length`: how many samples were taken, and the tokens in each.

    >>> result = nq.checkpoint.evaluate("model", "model", text="text.txt", sample_length=8)
    >>> result.samples, result.positions
    (16, 112)
    """

    source: Score
    quantized: tuple[Score, ...]
    samples: int
    sample_length: int

    @property
    def positions(self) -> int:
        """How many predictions were scored: every token of a sample but the first has one."""
        return self.samples * (self.sample_length - 1)


class TokenScores(NamedTuple):
    """Each has a row for each sample, and a column for each token that has a next one."""

    #: Minus the logarithm of the next token's probability.
    loss: np.ndarray
    kl: np.ndarray
    agrees: np.ndarray

    def figures(self) -> dict[str, float]:
        """The fields of a `Score`."""
        # Tokens of a sample share their context and topic, so they are not independent.
        means = self.kl.mean(axis=1)
        with np.errstate(all="ignore"):
            spread = means.std(ddof=1) if len(means) > 1 else math.nan
            return {
                "perplexity": float(np.exp(self.loss.mean())),
                "kl": float(means.mean()),
                "kl_standard_error": float(spread / math.sqrt(len(means))),
                "top_token_agreement": float(self.agrees.mean()),
            }
