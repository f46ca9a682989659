"""Runs each causal language model a block at a time, and compares with `from_pretrained`."""

from collections import Counter

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

from nbquant.checkpoint._running.blockwise import ENDS, Blockwise
from nbquant.checkpoint._source import open_source
from tests.families import tiny
from tests.families.runner import described, run_each

_TOLERANCE = 1e-4
_LENGTH, _WINDOW = 24, 8
#: What the tiny configs need in order to run.
_SETTINGS = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    **{name: {"head_dim": 32} for name in ("deepseek_v3", "longcat_flash", "youtu")},
}


def run(folder):
    """Prints the counts, and returns a line for each model that is wrong."""
    results = run_each(examine, sorted(CAUSAL), folder, lambda scratch: examine("llama", scratch))
    counts, faults = {"own": Counter(), "main": Counter()}, []
    for name, result in results.items():
        # An error outside the verdicts, such as a crash, could be the runner's.
        cases = {"own": ["wrong", result["error"]]} if "error" in result else result
        for case, (verdict, why) in cases.items():
            counts[case][verdict] += 1
            line = f"{name}{', saved by its main class' * (case == 'main')}: {verdict}: {why}"
            if verdict == "wrong":
                faults.append(line)
            elif verdict != "right":
                print(line)
    for case, title in ("own", "causal language models"), ("main", "saved by another main class"):
        verdicts = ", ".join(f"{n} {verdict}" for verdict, n in counts[case].most_common())
        print(f"{counts[case].total()} {title}: {verdicts}")
    return faults


def examine(model_type, scratch):
    """A vision model or a translator, say, is published as another class than the causal one."""
    classes = {"own": CAUSAL[model_type], "main": tiny.classes_by_type()[model_type][0]}
    if classes["main"] == classes["own"]:
        del classes["main"]
    return {case: _outcome(model_type, name, scratch / case) for case, name in classes.items()}


def _outcome(model_type, class_name, folder):
    tokens = torch.randint(3, 16, (3, _LENGTH), generator=torch.Generator().manual_seed(0))
    expected, failure = None, None
    for config in _configs(model_type, class_name):
        try:
            tiny.save_random(class_name, config(), folder)
            model = getattr(transformers, class_name).from_pretrained(folder, dtype=torch.float32)
            with torch.no_grad():
                expected = torch.cat(
                    [model(input_ids=t[None], use_cache=False).logits for t in tokens]
                )
            if expected.isfinite().all():
                return verdict(folder, tokens, expected)
            failure = "its logits are not finite"
        except Exception as error:  # Each architecture objects in its own way.
            failure = described(error)
    # An encoder or a translator gives no such logits, and must be refused.
    if class_name != CAUSAL[model_type] and (folder / "model.safetensors").exists():
        try:
            Blockwise(folder, open_source(folder).tensors)
        except ValueError as error:
            return "refused", str(error)
    return "not examined", f"transformers does not run the tiny model: {failure}"


def _configs(model_type, class_name):
    """Best first: with more layers, and a window that the samples exceed."""

    def plain(**changes):
        config = tiny.tiny_config(model_type, **_SETTINGS.get(model_type, {}) | changes)
        if class_name == CAUSAL[model_type] and hasattr(config, "is_decoder"):
            config.is_decoder = True
        return config

    def deeper():
        settings = plain().to_dict()
        is_nested = isinstance(settings.get("text_config"), dict)
        text = settings["text_config"] if is_nested else settings
        key = next(
            k for k in ("num_hidden_layers", "n_layer", "n_layers", "num_layers") if k in text
        )
        changes = {k: 2 * v for k, v in text.items() if isinstance(v, list) and len(v) == text[key]}
        changes = {k: v for k, v in changes.items() if "token" not in k} | {key: 2 * text[key]}
        changes |= {"sliding_window": _WINDOW} if text.get("sliding_window") else {}
        return plain(**({"text_config": changes} if is_nested else changes))

    return deeper, plain


def verdict(folder, tokens, expected):
    """Only a `ValueError` before any sample is run counts as a refusal."""
    runner = None
    try:
        runner = Blockwise(folder, open_source(folder).tensors)
        found = blockwise_logits(runner, tokens)
    except Exception as error:
        is_refusal = runner is None and isinstance(error, ValueError)
        return ("refused", str(error)) if is_refusal else ("wrong", described(error))
    if found.shape != expected.shape:
        return "wrong", f"its logits have the shape {tuple(found.shape)}"
    error = float((found - expected).abs().max() / expected.std())
    detail = f"{len(runner.blocks)} blocks, an error of {error:.1e}"
    return "right" if error < _TOLERANCE else "wrong", detail


@torch.no_grad()
def blockwise_logits(runner, tokens):
    """Samples take turns in each block, so state that a model keeps between blocks shows."""
    with runner.loaded(ENDS):
        batches = [runner.begin(part) for part in tokens.split([1, len(tokens) - 1])]
    for block in range(len(runner.blocks)):
        with runner.loaded(block):
            batches = [runner.through(block, batch) for batch in batches]
    halves = torch.arange(tokens.shape[1], device=runner.device).chunk(2)
    with runner.loaded(ENDS):
        logits = [torch.cat([runner.logits(b, half) for half in halves], 1) for b in batches]
    return torch.cat(logits).cpu()
