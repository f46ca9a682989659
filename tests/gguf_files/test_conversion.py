"""Tokenizers as `llama-tokenize` runs them, and the folders that are refused."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from nbquant.checkpoint import compress
from tests.gguf_files import llama_cpp
from tests.gguf_files.folders import (
    LLAMA_3,
    TEKKEN,
    TEXT,
    edit_json,
    write_byte_level,
    write_llama,
    write_sentencepiece,
)
from tests.gguf_files.synthetic import keys_in

SPLITTERS = {
    "gpt-2": {},
    "smollm": {"digits": True},
    "llama-bpe": {"regex": LLAMA_3, "ignore_merges": True, "adds_bos": True},
    "smaug-bpe": {"regex": LLAMA_3},
    "qwen2": {"regex": LLAMA_3.replace("{1,3}", "")},
    "tekken": {"regex": TEKKEN, "ignore_merges": True},
}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


@pytest.fixture
def folder(tmp_path):
    return write_llama(tmp_path / "model")


def tokenize(path, text):
    done = llama_cpp.run(
        "tokenize", "-m", path, "--ids", "--no-escape", "--log-disable", "-p", text
    )
    return json.loads(done.stdout)


def converted_keys(folder, out):
    compress(folder, out, "f16", force=True)
    return {key: value for key, (_, value) in keys_in(out).items()}


@pytest.mark.parametrize("name", SPLITTERS)
def test_byte_level(name, folder, out):
    tokenizer = write_byte_level(folder, **SPLITTERS[name])
    assert converted_keys(folder, out)["tokenizer.ggml.pre"] == name
    text = f"{TEXT}<think>the</s> end"
    assert tokenize(out, text) == tokenizer.encode(text).ids


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece(adds_space, folder, out):
    tokenizer = write_sentencepiece(folder, add_dummy_prefix=adds_space)
    edit_json(folder / "added_tokens.json", **{"<|end|>": 500})
    compress(folder, out, "f16")
    assert tokenize(out, f"{TEXT}<|end|>") == [*tokenizer.encode(TEXT, add_bos=True), 500]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "unigram", "hard_vocab_limit": False}, "is not BPE"),
        ({"byte_fallback": False, "vocab_size": 200}, "no byte fallback"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalizes text"),
        ({"remove_extra_whitespaces": True}, "normalizes text"),
    ],
)
def test_other_kinds_of_sentencepiece(options, message, folder, out, cli):
    write_sentencepiece(folder, **options)
    assert message in cli.fails("compress", folder, out)
    (path := folder / "tokenizer.model").write_bytes(path.read_bytes()[:1000])
    assert "is truncated" in cli.fails("compress", folder, out)


def test_sentencepiece_beside_the_tokenizer_json_of_transformers(folder, out, cli):
    transformers = pytest.importorskip("transformers")
    pieces = write_sentencepiece(folder)
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.save_pretrained(folder)
    compress(folder, out, "f16")
    assert tokenize(out, TEXT) == pieces.encode(TEXT, add_bos=True) == tokenizer.encode(TEXT)
    write_sentencepiece(folder, vocab_size=450)
    assert "disagree about the token" in cli.fails("compress", folder, out, "--force")


@pytest.fixture
def pieces_in_json(folder):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    write_sentencepiece(folder)
    transformers.LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
    return lambda: tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("normalizers", "pre_tokenizer"),
    [
        ([{"type": "Prepend", "prepend": "▁"}, MARK_SPACES], None),
        ([MARK_SPACES], None),
        ([], METASPACE | {"prepend_scheme": "never"}),
    ],
)
def test_tokenizer_json_decides_the_first_space(
    normalizers, pre_tokenizer, pieces_in_json, folder, out
):
    normalizer = {"type": "Sequence", "normalizers": normalizers}
    edit_json(folder / "tokenizer.json", normalizer=normalizer, pre_tokenizer=pre_tokenizer)
    compress(folder, out, "f16")
    assert tokenize(out, TEXT) == pieces_in_json().encode(TEXT).ids


@pytest.mark.parametrize(
    "changes",
    [
        {"normalizer": {"type": "Lowercase"}},
        {"pre_tokenizer": METASPACE | {"split": True}},
        {"pre_tokenizer": None},
    ],
)
def test_steps_that_sentencepiece_lacks(changes, pieces_in_json, folder, out, cli):
    before = pieces_in_json().encode(TEXT).ids
    edit_json(folder / "tokenizer.json", **changes)
    assert pieces_in_json().encode(TEXT).ids != before
    assert "convert the model first" in cli.fails("compress", folder, out)


def test_sentencepiece_as_transformers_5_saves_it(pieces_in_json, folder, out, cli):
    (folder / "tokenizer.model").unlink()
    assert "copy it there from the base model" in cli.fails("compress", folder, out)


@pytest.mark.parametrize("name", ["Delphi3", "taught-by-Phi-3", "modern-bertha"])
def test_the_folders_name_does_not_change_the_tokenizer(name, tmp_path, out):
    tokenizer = write_byte_level(folder := write_llama(tmp_path / name))
    tokenizer.add_special_tokens(["<|endoftext|>", "<unk>", "[MASK]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    compress(folder, out, "f16")
    text = "a  [MASK] b<think>  c</s> d"
    assert tokenize(out, text) == tokenizer.encode(text).ids


def test_special_tokens_and_chat_templates(folder, out):
    tokenizer = write_byte_level(folder)
    end, think = map(tokenizer.token_to_id, ("</s>", "<think>"))
    edit_json(folder / "generation_config.json", eos_token_id=[end, think])
    named = [{"name": "default", "template": "é {{ a }}"}, {"name": "tool use", "template": "b"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    keys = converted_keys(folder, out)
    assert [keys[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot")] == [end, think]
    assert keys["tokenizer.ggml.token_type"][end - 2 : end + 3] == [1, 3, 3, 4, 5]
    assert keys["tokenizer.chat_template"] == "é {{ a }}"
    assert keys["tokenizer.chat_template.tool_use"] == "b"
    edit_json(folder / "tokenizer_config.json", chat_template="c")
    assert converted_keys(folder, out)["tokenizer.chat_template"] == "c"
    (folder / "chat_template.jinja").write_text("d")
    assert converted_keys(folder, out)["tokenizer.chat_template"] == "d"


def test_the_end_of_a_text_where_the_tokenizers_config_names_none(folder, out):
    def ends_at(text):
        compress(folder, out, "f16", force=True)
        log = llama_cpp.run("tokenize", "-m", out, "-p", "a").stderr
        return re.search("EOS token += [0-9]+ '(.*)'", log)[1] == text

    tokenizer = write_byte_level(folder)
    (folder / "tokenizer_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=50256)  # GPT2Config's, whatever the vocabulary.
    assert ends_at("</s>")
    (folder / "tokenizer.json").write_bytes(tokenizer.to_str().replace("</s>", "<e>").encode())
    with pytest.warns(UserWarning, match="arbitrary token"):
        assert not ends_at("<e>")
    edit_json(folder / "generation_config.json", eos_token_id=tokenizer.token_to_id("</s>"))
    assert ends_at("<e>")


def test_an_adapter_beside_the_weights(folder, out):
    write_byte_level(folder)
    edit_json(folder / "adapter_config.json", peft_type="LORA")
    with pytest.warns(UserWarning, match="adapter .* is ignored"):
        compress(folder, out, "f16")


def test_a_sliding_window_cuts_the_context(folder, out):
    write_byte_level(folder)
    edit_json(folder / "config.json", model_type="mistral", sliding_window=128)
    with pytest.warns(UserWarning, match="no sliding window"):
        assert converted_keys(folder, out)["llama.context_length"] == 128


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config", {"model_type": "gemma"}, "convert the model first"),
        ("config", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("config", {"rope_scaling": {"type": "dynamic"}}, "RoPE scaling 'dynamic'"),
        ("config", {"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 2}}, "mscale"),
        ("config", {"rope_scaling": {"factor": 2}, "rope_parameters": {}}, "merge them"),
        ("config", {"rope_parameters": {"full_attention": {}}}, "each kind of layer"),
        ("config", {"model_type": "qwen2", "head_dim": 8}, "head_dim 8"),
        ("config", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("config", {"hidden_size": "32"}, "must be a positive integer"),
        ("config", {"num_key_value_heads": 1}, "config.json says (16, 32)"),
        ("config", {"num_hidden_layers": 2}, "no tensor for blk.1."),
        ("config", {"num_hidden_layers": 10**9}, "more than the model has"),
        ("config", {"tie_word_embeddings": False}, "no tensor for output.weight"),
        ("config", {"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ("tokenizer", {"pre_tokenizer": {"type": "ByteLevel"}}, "unknown pre-tokenizer"),
        ("tokenizer", {"pre_tokenizer": {"type": "Metaspace"}}, "neither a byte-level"),
        ("tokenizer", {"normalizer": {"type": "Lowercase"}}, "normalizer"),
        ("tokenizer", {"post_processor": {"type": "BertProcessing"}}, "post-processor"),
        ("tokenizer", {"model": {"merges": 1}}, "list of merges"),
        ("tokenizer_config", {"add_prefix_space": True}, "add_prefix_space"),
        ("added_tokens", {"far": 640}, "only 640 rows"),
        ("added_tokens", {"a": 630}, "two ids for 'a'"),
    ],
)
def test_what_cannot_be_converted(file, changes, message, folder, out, cli):
    write_byte_level(folder)
    edit_json(folder / f"{file}.json", **changes)
    assert message in cli.fails("compress", folder, out)
    assert not out.exists()


def test_only_known_buffers_are_dropped(folder, out, cli):
    write_byte_level(folder)
    write_llama(folder, **{"model.layers.0.self_attn.q_norm.weight": np.ones(16, "f4")})
    assert "no place for the tensor model.layers.0" in cli.fails("compress", folder, out)
    write_llama(folder, **{"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4")})
    assert converted_keys(folder, out)["GGUF.tensor_count"] == 11


def test_another_family_is_refused_before_its_weights_come(folder, out, cli, monkeypatch):
    hub, asked = pytest.importorskip("huggingface_hub"), set()
    edit_json(folder / "config.json", model_type="gemma")

    def download(name, allow_patterns, **options):
        asked.update(allow_patterns)
        return folder

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert "convert the model first" in cli.fails("compress", "owner/tiny", out)
    assert asked == {"config.json"}


def test_a_hub_name_needs_no_framework(tmp_path, out, pytestconfig, monkeypatch):
    pytest.importorskip("huggingface_hub")
    repository, commit = tmp_path / "models--owner--tiny", "0" * 40
    write_byte_level(write_llama(repository / "snapshots" / commit))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None, tokenizers=None);"
        "from nbquant.checkpoint import compress; compress('owner/tiny', sys.argv[1], 'bf16')"
    )
    subprocess.run([sys.executable, "-c", script, out], check=True, cwd=pytestconfig.rootpath)
    assert keys_in(out)["general.name"][1] == "tiny"
