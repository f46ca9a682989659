"""Each tensor gets the type that `llama-quantize` gives it."""

import numpy as np
import pytest

from nbquant.checkpoint._gguf.plan import choose_types
from nbquant.checkpoint._gguf.reader import open_gguf
from nbquant.checkpoint._gguf_request import MIXES, GgufRequest
from tests.gguf_files import llama_cpp
from tests.gguf_files.synthetic import (
    model_tensors,
    random_importance,
    write_importance,
    write_model,
)

#: The arguments of `model_tensors`, and those of `write_model`.
MODELS = {
    "plain": ({"layers": 35}, {}),
    "grouped and tied": ({"layers": 17, "tied": True}, {"shared_heads": 2}),
    "narrow": ({"layers": 9, "width": 96, "inner": 512, "tied": True}, {"shared_heads": 4}),
    "8 experts": ({"layers": 16, "experts": 8}, {"experts": 8}),
    "4 experts": ({"layers": 16, "experts": 4}, {"experts": 4}),
    "70B": ({"layers": 80}, {"shared_heads": 1}),
    "falcon": ({"layers": 32, "fused": True}, {"family": "falcon", "shared_heads": 1}),
    "gpt2": ({"layers": 12, "fused": True, "tied": True}, {"family": "gpt2"}),
}


def assert_same_plan(path, mix, imatrix=None):
    model, request = open_gguf(path), GgufRequest.checked(mix, (), (), None, imatrix)
    ours = [(c.tensor.name, c.type) for c in choose_types(model.tensors, model.metadata, request)]
    options = ("--imatrix", imatrix) if imatrix else ()
    assert ours == list(llama_cpp.planned_types(path, mix, *options).items()), mix


@pytest.mark.parametrize("name", MODELS)
def test_every_mix(name, tmp_path):
    tensors = model_tensors(**MODELS[name][0])
    path = write_model(tmp_path / "model.gguf", tensors, **MODELS[name][1])
    imatrix = write_importance(tmp_path / "imatrix.gguf", random_importance(tensors))
    for mix in MIXES:
        if mix != "q2_k_s":
            assert_same_plan(path, mix)
        if mix in ("q2_k_s", "q4_0", "q5_0", "iq4_nl", "iq4_xs"):
            assert_same_plan(path, mix, imatrix)


@pytest.mark.parametrize("shared_heads", [2, 8])
@pytest.mark.parametrize(
    "family", ["llama", "llama-embed", "deci", "qwen2", "qwen2vl", "qwen3", "olmo", "jais2"]
)
def test_which_models_count_as_70b(family, shared_heads, tmp_path):
    tensors = model_tensors(68 if family == "jais2" else 80)
    assert_same_plan(write_model(tmp_path / "model.gguf", tensors, family, shared_heads), "q3_k_s")


@pytest.mark.parametrize("mix", ["q2_k", "q4_k_m", "iq4_xs"])
def test_rows_that_fit_no_block(mix, tmp_path):
    """In the mixes of smaller blocks, `llama-quantize` gives up."""
    assert_same_plan(write_model(tmp_path / "model.gguf", model_tensors(inner=40)), mix)


def test_special_tensors(tmp_path):
    outside = ("position_embd", "token_types", "per_layer_token_embd", "per_layer_model_proj")
    outside += ("v.patch_embd", "v.position_embd", "v.sam.neck.0", "mm.patch_merger", "altup_proj")
    inside = ("ssm_conv1d", "shortconv.conv", "time_mix_w1", "time_mix_key", "time_mix_decay_w2")
    inside += ("attn_rel_b", "attn_kv_b", "cross_attn_v", "attn_q_norm", "laurel_l", "ssm_in")
    matrix = np.ones((2, 256), "f4")
    tensors = model_tensors(9, tied=True) | {f"{name}.weight": matrix for name in outside}
    tensors |= {f"blk.1.{name}.weight": matrix for name in inside}
    tensors |= {"blk.1.ssm_a": matrix, "row.weight": matrix[:1], "column.weight": matrix[:, :1]}
    assert_same_plan(write_model(tmp_path / "model.gguf", tensors, "gpt2"), "q4_k_m")
