"""A block at a time, a model computes what transformers does. `tests.families` tries them all."""

import platform
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from nbquant.checkpoint._running.blockwise import ENDS, Blockwise
from nbquant.checkpoint._source import open_source
from tests.families.blockwise import verdict
from tests.gguf_files.folders import edit_json
from tests.running.models import load, save_model, save_with_tower

POPULAR = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt2", "gpt_neox"),
    *("opt", "falcon", "mixtral", "qwen3_moe", "olmoe", "deepseek_v3", "granite"),
)
TOKENS = torch.randint(3, 600, (3, 24), generator=torch.Generator().manual_seed(0))


def outcome(folder):
    return verdict(folder, TOKENS, load(folder)(TOKENS, use_cache=False).logits)


def runner_of(folder):
    return Blockwise(folder, open_source(folder).tensors)


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("model_type", POPULAR)
def test_logits(model_type, tmp_path):
    result, why = outcome(save_model(tmp_path, model_type))
    assert result == "right", why


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other heaps are left alone")
def test_what_a_block_frees_goes_back_to_the_system(tmp_path):
    def resident():
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    with runner_of(save_model(tmp_path)).loaded(0):
        arrays = [np.ones(100_000, np.uint8) for _ in range(2000)]
        before = resident()
        # Those that stay keep the heap from shrinking by itself.
        del arrays[::2]
    assert before - resident() > 80e6


def test_the_comparison_sees_two_norms_change_places(tmp_path):
    expected = load(save_model(tmp_path))(TOKENS).logits
    a, b = (f"model.layers.{i}.input_layernorm.weight" for i in (1, 2))
    edit_tensors(tmp_path, lambda t: t.update({a: t[b], b: t[a]}))
    assert verdict(tmp_path, TOKENS, expected)[0] == "wrong"


def test_a_tied_head_that_is_stored_with_other_values(tmp_path):
    edit_json(save_model(tmp_path) / "config.json", tie_word_embeddings=True)
    assert outcome(tmp_path)[0] == "right"


def test_a_tied_head_that_is_stored_twice_is_loaded_once(tmp_path):
    save_model(tmp_path, tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
    with runner_of(tmp_path).loaded(ENDS) as weights:
        assert sorted(len(filling.places) for filling in weights) == [1, 2]


def test_a_larger_tower_of_the_same_depth_is_not_taken_for_the_blocks(tmp_path):
    result, why = outcome(save_with_tower(tmp_path, width=128))
    assert result == "right", why


def test_only_the_loaded_stage_has_values(tmp_path):
    runner = runner_of(save_model(tmp_path))

    def real():
        return {name for name, p in runner.model.named_parameters() if not p.is_meta}

    with runner.loaded(1):
        assert real() == {n for n in load_file(tmp_path / "model.safetensors") if ".1." in n}
    assert real() == set()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("model.layers.2.mlp.up_proj.weight"), "known to be model.layers.2.mlp.up"),
        (lambda t: t.update({"model.norm.weight": np.ones(3, "f4")}), r"calls for \(64,\)"),
    ],
)
def test_tensors_that_do_not_fit_the_config(edit, message, tmp_path):
    edit_tensors(save_model(tmp_path), edit)
    with pytest.raises(ValueError, match=message):
        runner_of(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["BertForMaskedLM"]}, "it is a BertForMaskedLM"),
        ({"is_decoder": False}, "it is not causal"),
        ({"model_type": "llava"}, "no such class for the model type 'llava'$"),
        ({"model_type": "unheard-of"}, "cannot be run as a causal language model"),
    ],
)
def test_other_kinds_of_model(changes, message, tmp_path):
    edit_json(save_model(tmp_path, "bert", is_decoder=True) / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        runner_of(tmp_path)
