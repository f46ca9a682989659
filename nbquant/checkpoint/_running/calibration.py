"""Takes samples of text through a model, a block at a time, and keeps what its layers multiply."""

import contextlib
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from nbquant.checkpoint._measured import LayerInputs, Sensitivity, matrix_names
from nbquant.checkpoint._meter import Meter
from nbquant.checkpoint._running.blockwise import ENDS, Batch, Blockwise
from nbquant.checkpoint._running.errors import enough_memory, running
from nbquant.checkpoint._running.parameters import Filling
from nbquant.checkpoint._running.samples import samples_of
from nbquant.checkpoint._running.sensitivity import PASSES, Backpropagation
from nbquant.checkpoint._running.watching import HeadReached, Watcher
from nbquant.checkpoint._tensor import Tensor
from nbquant.checkpoint._text import CALIBRATION_SAMPLES, Text

_TOKENS_AT_ONCE = 2048
#: Sensitivities are sums over whole matrices, so they settle on fewer tokens than a Hessian does.
_TOKENS_FOR_SENSITIVITY = 8192
#: On a CPU, to pass so many tokens through a matrix takes about as long as to quantize it.
_TOKENS_A_UNIT_OF_WORK = 1500


class Calibration:
    """Whatever can be refused is refused as it is made. `folder` has the config and tokenizer."""

    def __init__(self, folder: Path, tensors: Sequence[Tensor], text: Text) -> None:
        self._runner = runner = Blockwise(folder, tensors)
        self.samples = samples_of(text, folder, runner.model, CALIBRATION_SAMPLES)
        self._few_samples = self.samples[: max(1, _TOKENS_FOR_SENSITIVITY // self.samples.shape[1])]
        self._stages = [*range(len(runner.blocks)), ENDS]
        self._turns = {
            name: turn
            for turn, stage in enumerate(self._stages)
            for filling in runner.stages[stage]
            for tensor in (filling.tensor, *filling.layers, *filling.copies)
            for name in (tensor.name, *matrix_names(tensor))
        }
        embedding = runner.model.get_input_embeddings()
        self._looked_up = {
            filling.tensor.name
            for filling in runner.stages[ENDS]
            for module, _ in filling.places
            if module is embedding or isinstance(module, torch.nn.Embedding)
        }
        self._values = [sum(f.tensor.size for f in runner.stages[stage]) for stage in self._stages]
        self._passes: Iterator[dict[str, LayerInputs]] = iter(())
        self._turn, self._inputs = -1, dict[str, LayerInputs]()
        self._unseen: list[str] = []

    def work(self, with_sensitivities: bool) -> int:
        """What this will add to a meter."""
        total = len(self.samples) * sum(map(self._work_of_sample, self._values))
        few = len(self._few_samples) * PASSES * sum(map(self._work_of_sample, self._values))
        return total + few * with_sensitivities

    def sensitivities(
        self, wanted: Collection[str], meter: Meter
    ) -> Iterator[tuple[str, Sensitivity]]:
        """A matrix that is used in two ways comes twice, and one that is not used does not come."""
        work = dict(zip(self._stages, map(self._work_of_sample, self._values), strict=True))

        def report(stage: int, passes: int) -> None:
            meter.advance(passes * work[stage])

        with enough_memory():
            yield from Backpropagation(self._runner, self._few_samples, wanted, report).run()

    def turn_of(self, name: str) -> int:
        """Tensors must be asked for in the order of this. -1 for one that text does not reach."""
        return self._turns.get(name, -1)

    @contextlib.contextmanager
    def running(self, wanted: Collection[str], meter: Meter) -> Iterator[None]:
        """Within this, `inputs_of` gives those of each wanted matrix, once."""
        self._passes = self._run(frozenset(wanted), meter)
        with enough_memory():
            yield
        for values in self._values[self._turn + 1 :]:
            meter.advance(len(self.samples) * self._work_of_sample(values))
        if self._unseen:
            count, examples = len(self._unseen), ", ".join(self._unseen[:3])
            warnings.warn(
                f"no token of the text reached {count} of the matrices, so those are quantized "
                f"without calibration: {examples}{', ...' * (count > 3)}",
                stacklevel=2,
            )

    def inputs_of(self, name: str) -> LayerInputs:
        """Runs the model as far as it must."""
        while self._turn < self.turn_of(name):
            self._inputs.clear()
            self._turn, self._inputs = self._turn + 1, next(self._passes)
        if name not in self._inputs and name not in self._looked_up:
            self._unseen.append(name)
        return self._inputs.pop(name, LayerInputs())

    def _work_of_sample(self, values: int) -> int:
        return values * self.samples.shape[1] // _TOKENS_A_UNIT_OF_WORK

    def _run(self, wanted: Collection[str], meter: Meter) -> Iterator[dict[str, LayerInputs]]:
        """Every block gets the float model's activations, so that one pass is enough."""
        runner, count = self._runner, max(1, _TOKENS_AT_ONCE // self.samples.shape[1])
        with running(), runner.loaded(ENDS):
            batches = [runner.begin(tokens) for tokens in self.samples.split(count)]
        for stage, values in zip(self._stages, self._values, strict=True):
            yield self._pass(stage, batches, wanted, meter, self._work_of_sample(values))

    def _pass(
        self, stage: int, batches: list[Batch], wanted: Collection[str], meter: Meter, work: int
    ) -> dict[str, LayerInputs]:
        with self._runner.loaded(stage) as weights:
            watcher = self._watcher(stage, weights, wanted)
            for index, batch in enumerate(batches):
                with running(), watcher, contextlib.suppress(HeadReached):
                    if stage == ENDS:
                        self._runner.logits(batch)
                    else:
                        batches[index] = self._runner.through(stage, batch)
                self._runner.check_finite(batches[index].hidden, stage)
                meter.advance(work * len(batch.tokens))
        return watcher.inputs

    def _watcher(
        self, stage: int, weights: Mapping[Filling, torch.Tensor], wanted: Collection[str]
    ) -> Watcher:
        head = getattr(self._runner.model.get_output_embeddings(), "weight", None)
        return Watcher(weights, wanted, head if stage == ENDS else None)
