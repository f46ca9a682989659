"""How much an error in each weight moves the model's predictions.

With next tokens drawn from the model's own predictions, the mean squared gradient of a weight is
the curvature of the KL divergence in it. Small, independent errors `e` then cost half the sum of
`curvature * e**2`.
"""

import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from nbquant._ops.hessian import uncompensated_shares
from nbquant.checkpoint._measured import LayerInputs, Sensitivity
from nbquant.checkpoint._running.blockwise import ENDS, Batch, Blockwise
from nbquant.checkpoint._running.errors import running
from nbquant.checkpoint._running.parameters import Filling
from nbquant.checkpoint._running.watching import Watcher, matrices_of

#: The work for a sample in a stage, in passes of calibration: one forward, and the rest back.
PASSES = 4
_SAMPLED_ROWS = 128


class Backpropagation:
    """Holds one stage at a time. The blocks' inputs wait in temporary files.

    `report(stage, passes)` is told of the work as it is done.
    """

    def __init__(
        self,
        runner: Blockwise,
        samples: torch.Tensor,
        wanted: Collection[str],
        report: Callable[[int, int], None],
    ) -> None:
        self._runner, self._samples, self._wanted, self._report = runner, samples, wanted, report
        self._random = torch.Generator(runner.device).manual_seed(0)
        self._batches: list[Batch] = []
        #: For each sample, that of the hidden state where the way back has come to.
        self._gradients: list[torch.Tensor] = []
        #: That of a head, by which an embedding that is tied to it will be quantized.
        self._importance: dict[str, np.ndarray] = {}

    def run(self) -> Iterator[tuple[str, Sensitivity]]:
        with tempfile.TemporaryDirectory(prefix="nbquant-") as scratch:
            files = [Path(scratch, f"{block}.npy") for block in range(len(self._runner.blocks))]
            self._forward(files)
            yield from self._measure(ENDS, self._through_head, PASSES - 1)
            for block, file in reversed(list(enumerate(files))):
                states = torch.from_numpy(np.load(file)).to(self._runner.device)
                self._batches = list(map(Batch.holding, self._batches, states))
                yield from self._measure(block, self._through_block, PASSES - 1)
            yield from self._measure(ENDS, self._through_embedding, 1)

    def _forward(self, files: list[Path]) -> None:
        runner = self._runner
        with running(), runner.loaded(ENDS):
            self._batches = [runner.begin(sample[None]) for sample in self._samples]
        self._gradients = [torch.empty(0)] * len(self._batches)
        for block, file in enumerate(files):
            np.save(file, np.stack([batch.hidden.cpu().numpy() for batch in self._batches]))
            with runner.loaded(block):
                for index, batch in enumerate(self._batches):
                    with running():
                        self._batches[index] = runner.through(block, batch)
                    runner.check_finite(self._batches[index].hidden, block)
                    self._report(block, 1)

    def _measure(
        self, stage: int, step: Callable[[int, int, Watcher], None], passes: int
    ) -> Iterator[tuple[str, Sensitivity]]:
        with self._runner.loaded(stage) as loaded:
            weights = {
                filling: values.requires_grad_()
                for filling, values in loaded.items()
                if any(self._is_wanted(names) for names, _ in matrices_of(filling, values))
            }
            watcher, squares = Watcher(weights, self._wanted), dict[Filling, torch.Tensor]()
            for index in range(len(self._batches)):
                with running(), torch.enable_grad():
                    step(stage, index, watcher)
                    _add_squared_gradients(weights, squares)
                self._report(stage, passes)
            for filling, total in squares.items():
                prices = total.div_(2 * self._samples.numel())
                yield from self._of_filling(filling, weights[filling].detach(), prices, watcher)

    def _is_wanted(self, names: list[str]) -> bool:
        return any(name in self._wanted for name in names)

    def _through_head(self, stage: int, index: int, watcher: Watcher) -> None:
        hidden = self._batches[index].hidden.requires_grad_()
        with watcher:
            logits = self._runner.logits(self._batches[index])[0]
        # The gradient of the cross-entropy, with tokens that the model itself would choose.
        surprise = logits.detach().softmax(-1)
        self._runner.check_finite(surprise, ENDS)
        drawn = _drawn(surprise, self._random)
        surprise[torch.arange(len(drawn), device=drawn.device), drawn] -= 1
        logits.backward(surprise)
        self._gradients[index] = hidden.grad  # type: ignore[assignment]

    def _through_block(self, block: int, index: int, watcher: Watcher) -> None:
        hidden = self._batches[index].hidden.requires_grad_()
        with watcher:
            result = self._runner.through(block, self._batches[index])
        result.hidden.backward(self._gradients[index])
        self._gradients[index] = hidden.grad  # type: ignore[assignment]

    def _through_embedding(self, stage: int, index: int, watcher: Watcher) -> None:
        hidden = self._runner.begin(self._batches[index].tokens).hidden
        if hidden.requires_grad:
            hidden.backward(self._gradients[index])

    def _of_filling(
        self, filling: Filling, values: torch.Tensor, prices: torch.Tensor, watcher: Watcher
    ) -> Iterator[tuple[str, Sensitivity]]:
        pairs = zip(matrices_of(filling, values), matrices_of(filling, prices), strict=True)
        for (names, matrix), (_, own_prices) in pairs:
            inputs = watcher.inputs.pop(names[0], LayerInputs())
            if inputs.observer:
                self._importance[names[0]] = inputs.observer.importance.cpu().numpy()
                if names[0] in watcher.transposed:
                    matrix, own_prices = matrix.T, own_prices.T
                own_prices *= torch.tensor(uncompensated_shares(inputs.observer)).to(own_prices)
            importance = self._importance.get(names[0], np.ones(matrix.shape[1]))
            # Of a tied pair that is stored twice, the embedding comes first and the head last.
            owners = names if filling.layers else [names[-1 if inputs.observer else 0]]
            parts = matrix.chunk(len(owners)), own_prices.chunk(len(owners))
            for name, *part in zip(owners, *parts, strict=True):
                if name in self._wanted and (sample := _sampled_rows(*part)):
                    yield name, Sensitivity(*sample, importance)


def _add_squared_gradients(
    weights: Mapping[Filling, torch.Tensor], squares: dict[Filling, torch.Tensor]
) -> None:
    for filling, values in weights.items():
        if (gradient := values.grad) is not None:
            values.grad, square = None, gradient.square_()
            squares[filling] = squares[filling].add_(square) if filling in squares else square


def _drawn(probabilities: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """A token for each row. `multinomial` would draw a number for each probability."""
    reach = probabilities.cumsum(-1)
    marks = torch.rand(len(reach), 1, generator=random, device=reach.device) * reach[:, -1:]
    return torch.searchsorted(reach, marks)[:, 0]


def _sampled_rows(
    matrix: torch.Tensor, prices: torch.Tensor
) -> tuple[np.ndarray, np.ndarray] | None:
    """Rows in proportion to their likely cost, with prices that make up for the others."""
    costs = (prices.sum(1) * matrix.norm(dim=1).square()).double().cpu().numpy()
    if not np.isfinite(costs).all():
        raise ValueError("the gradients of the model are not finite")
    if not costs.any():
        return None
    shares = costs / costs.sum()
    marks = (np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS
    rows, hits = np.unique(np.searchsorted(shares.cumsum(), marks), return_counts=True)
    stands_for = (hits / (_SAMPLED_ROWS * shares[rows])).astype(np.float32)
    values, own = (t[torch.from_numpy(rows)].contiguous().cpu().numpy() for t in (matrix, prices))
    return values, own * stands_for[:, None]
