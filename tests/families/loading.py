"""Compresses a tiny model, loads it in transformers, and compares it with its source."""

import hashlib
import json
import re
import shutil
import warnings
from dataclasses import dataclass
from functools import cached_property

import torch
import transformers

import nbquant as nq
from nbquant.checkpoint import compress
from tests.families import tiny
from tests.families.runner import described

#: Equal weights still give other roundings where experts are computed one by one.
_OUTPUT_TOLERANCE = 2**-5


@dataclass(frozen=True)
class Outcome:
    #: "right", "refused", "for the other runtime" or "wrong".
    verdict: str
    #: What was compared, or what stands in the way.
    detail: str


class Source:
    """A saved tiny model. The folder `memory` keeps the outcome of each checkpoint."""

    runtime = "transformers"

    def __init__(self, class_name, config, folder, memory=None):
        self.folder, self.output = folder, folder.with_name("compressed")
        self._class, self._memory = getattr(transformers, class_name), memory or folder.parent
        tiny.save_random(class_name, config, folder)

    @cached_property
    def original(self):
        return self._open()

    def _open(self):
        model, problems = self._load(self.folder)
        weights = {name: x.clone() for name, x in model.state_dict().items()}
        return model, problems, weights, tiny.working_inputs(model)

    def compress(self, **options):
        shutil.rmtree(self.output, ignore_errors=True)
        with warnings.catch_warnings(action="ignore"):
            return compress(self.folder, self.output, **options)

    def default_layers(self):
        try:
            return list(self.compress().schemes)
        except ValueError:
            return []

    def outcome_of(self, **options):
        try:
            summary = self.compress(**options)
        except ValueError as error:
            return Outcome("refused", str(error))
        if self.runtime not in summary.loads_in:
            return Outcome("for the other runtime", summary.caveats.get(self.runtime, "unchecked"))
        files = b"".join(path.read_bytes() for path in sorted(self.output.iterdir()))
        known = self._memory / hashlib.sha256(files).hexdigest()
        if not known.exists():
            self.original  # noqa: B018 (a source that does not load is no fault of a case)
            try:
                outcome = ["right", self.compare(self.output, summary)]
            except Exception as error:  # A loader fails in many ways.
                outcome = ["wrong", described(error)]
            known.write_text(json.dumps(outcome))
        return Outcome(*json.loads(known.read_text()))

    def compare(self, folder, summary):
        """Raises unless the model in `folder` is this one. Returns what was compared."""
        original, old_problems, weights, inputs = self.original
        model, problems = self._load(folder)
        # A compressed module lists the buffers that a model computes for itself, as Gemma's scale.
        computed = {k: x for k, x in original.named_buffers() if ("missing_keys", k) in problems}
        problems -= {("missing_keys", name) for name in computed.keys() - weights.keys()}
        assert problems <= old_problems, sorted(problems - old_problems)[:3]
        outputs = inputs and tiny.call(model, inputs)
        if hasattr(model, "ct_decompress_hook"):
            model.hf_quantizer.compressor.decompress_model(model)
        loaded = _with_stacks(model.state_dict(), weights)
        tolerance = tolerance_of(summary)
        for name, weight in (computed | weights).items():
            assert name in loaded, f"{name} is lost"
            if ("missing_keys", name) not in old_problems:
                assert is_close(loaded[name], weight, tolerance), f"{name} differs"
        if not outputs:
            return "weights"
        # The float model is given the same weights, so that rounding to codes plays no part.
        original.load_state_dict({name: loaded[name] for name in weights})
        has_activations = any("activations" in part for part in summary.parts)
        for output, expected in zip(outputs, tiny.call(original, inputs), strict=True):
            assert torch.equal(output.isfinite(), expected.isfinite()), "outputs are not finite"
            output, expected = (x.double().nan_to_num(0, 0, 0) for x in (output, expected))
            error, size = (output - expected).norm(), expected.norm()
            assert has_activations or error <= _OUTPUT_TOLERANCE * size, f"outputs: {error / size}"
        return "weights" if has_activations else "weights and outputs"

    def _load(self, folder):
        torch.manual_seed(0)
        model, info = self._class.from_pretrained(folder, output_loading_info=True)
        kinds = ("missing_keys", "mismatched_keys")
        return model, {(kind, str(name)) for kind in kinds for name in info[kind]}


def tolerance_of(summary):
    """Floats hold the values of a tiny model exactly.

    Integers of b bits take 2**b - 1 steps from -m to m, and are off by half a step there. To that
    come the roundings of the scale and of the product to bfloat16.
    """
    bits = [s.format.bits for s in summary.schemes.values() if isinstance(s.format, nq.Int)]
    return 1 / (2 ** min(bits) - 1) + 2**-7 if bits else 0


def is_close(loaded, source, tolerance):
    if loaded.shape != source.shape:
        return False
    loaded, source = loaded.bfloat16(), source.bfloat16()
    return torch.equal(loaded, source) or bool(
        ((loaded - source).abs_() <= source.abs().mul_(tolerance)).all()
    )


def _with_stacks(loaded, source):
    """Llama 4 has a Linear layer for each matrix of each expert once it is quantized."""
    for name in source.keys() - loaded.keys():
        if match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            roles = match[2].split("_")
            experts = [
                torch.cat([loaded[f"{match[1]}.{expert}.{role}_proj.weight"] for role in roles]).T
                for expert in range(len(source[name]))
            ]
            loaded[name] = torch.stack(experts)
    return loaded
