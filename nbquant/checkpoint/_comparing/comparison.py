"""Runs a source and its quantized models on the same samples, and compares their predictions."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from nbquant.checkpoint._comparing.sameness import check_same_config, check_same_tensors
from nbquant.checkpoint._running.blockwise import ENDS, Batch, Blockwise
from nbquant.checkpoint._running.errors import CANNOT_RUN, as_refusal, enough_memory, quietly
from nbquant.checkpoint._running.samples import samples_of
from nbquant.checkpoint._scored_model import ScoredModel, compared, open_original, open_quantized
from nbquant.checkpoint._scores import TokenScores
from nbquant.checkpoint._text import Text

#: Logits are computed for so many positions at once, and compared in float64 for as few as stay
#: in cache.
_POSITIONS, _COMPARED_POSITIONS = 256, 4


class Comparison:
    """Whatever can be refused is refused as it is made. `most` is the default count of samples."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        quantized: Sequence[str | os.PathLike[str]],
        revision: str | None,
        text: Text,
        most: int,
    ) -> None:
        original = open_original(source, revision)
        #: The source comes first.
        self.models = [original, *(open_quantized(path, original) for path in quantized)]
        self._runners = [Blockwise(original.folder, original.tensors)]
        self.samples = samples_of(text, original.folder, self._runners[0].model, most)
        #: The source's parameters, with those of parts that text does not reach, such as a tower.
        self.values = sum(p.numel() for p in self._runners[0].model.parameters())
        self.values += sum(t.size for t in self._runners[0].unused if t.name.endswith("weight"))
        for model in self.models[1:]:
            with compared(model.name, original):
                self._runners.append(self._checked_runner(model))

    def run(self, progress: Callable[[int, int], None]) -> list[tuple[ScoredModel, TokenScores]]:
        reference = self._runners[0]
        total = len(self.models) * len(self.samples) * (len(reference.blocks) + 1)
        steps = itertools.count()

        def step() -> None:
            progress(next(steps), total)

        step()
        results = []
        with torch.no_grad(), enough_memory(), quietly():
            expected = _through_blocks(reference, self.samples, step)
            for model, runner in zip(self.models, self._runners, strict=True):
                is_source = runner is reference
                found = expected if is_source else _through_blocks(runner, self.samples, step)
                results.append((model, _scores(runner, found, reference, expected, step)))
                if is_source and np.isnan(results[0][1].loss).any():
                    raise ValueError(f"the outputs of {model.name} are not finite")
                del found
        return results

    def _checked_runner(self, model: ScoredModel) -> Blockwise:
        source = self.models[0]
        if model.longest and self.samples.shape[1] > model.longest:
            raise ValueError(
                f"llama.cpp lacks its sliding window: give a --sample-length of {model.longest} "
                "or less"
            )
        check_same_config(model.folder, source.folder)
        # Its own config differs at most in whether the head is tied.
        runner = Blockwise(model.folder, model.tensors)
        check_same_tensors(runner, self._runners[0])
        return runner


def _through_blocks(
    runner: Blockwise, samples: torch.Tensor, step: Callable[[], None]
) -> list[Batch]:
    with runner.loaded(ENDS):
        batches = [runner.begin(sample[None]) for sample in samples]
    for block in range(len(runner.blocks)):
        with runner.loaded(block):
            for index, batch in enumerate(batches):
                with as_refusal(CANNOT_RUN):
                    batches[index] = runner.through(block, batch)
                step()
    return [Batch(batch.tokens, batch.hidden, []) for batch in batches]


def _scores(
    runner: Blockwise,
    found: Sequence[Batch],
    reference: Blockwise,
    expected: Sequence[Batch],
    step: Callable[[], None],
) -> TokenScores:
    rows = []
    with contextlib.ExitStack() as heads:
        for each in dict.fromkeys([runner, reference]):
            heads.enter_context(each.loaded(ENDS))
        for ours, theirs in zip(found, expected, strict=True):
            parts = _logits(runner, ours)
            pairs: Iterator[tuple[torch.Tensor, torch.Tensor]]
            if runner is reference:
                pairs = ((part, part) for part in parts)
            else:
                pairs = zip(parts, _logits(reference, theirs), strict=True)
            targets = ours.tokens[0, 1:].split(_COMPARED_POSITIONS)
            figures = [_figures(*pair, tokens) for pair, tokens in zip(pairs, targets, strict=True)]
            rows.append(torch.cat(figures, dim=1).cpu().numpy())
            step()
    return TokenScores(*np.stack(rows, axis=1))


def _logits(runner: Blockwise, batch: Batch) -> Iterator[torch.Tensor]:
    """Of a sample's tokens that have a next one, a few positions at a time."""
    positions = torch.arange(batch.tokens.shape[1] - 1, device=runner.device)
    for part in positions.split(_POSITIONS) if runner.selects_positions else [positions]:
        yield from runner.logits(batch, part)[0].split(_COMPARED_POSITIONS)


def _figures(logits: torch.Tensor, source: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """A row for each field of `TokenScores`."""
    log_q = logits.log_softmax(-1, dtype=torch.float64)
    log_p = log_q if source is logits else source.log_softmax(-1, dtype=torch.float64)
    loss = -log_q.gather(-1, targets[:, None])[:, 0]
    # A token that the source rules out adds nothing, whatever the other says of it.
    kl = (log_p - log_q).masked_fill_(log_p.isneginf(), 0).mul_(log_p.exp()).sum(-1)
    agrees = (logits.argmax(-1) == source.argmax(-1)).double().masked_fill_(kl.isnan(), torch.nan)
    return torch.stack([loss, kl, agrees])
