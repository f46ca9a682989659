"""`compress --calibration`, beside Hessians that transformers' whole model gives to plain hooks."""

import json
import warnings

import numpy as np
import pytest
import torch
import transformers

from nbquant.checkpoint import compress, evaluate
from nbquant.checkpoint._measured import LayerInputs
from nbquant.checkpoint._meter import Meter
from nbquant.checkpoint._running.calibration import Calibration
from nbquant.checkpoint._running.parameters import Filling
from nbquant.checkpoint._source import open_source
from nbquant.checkpoint._text import Text
from tests.gguf_files import llama_cpp
from tests.running.models import TEXT, load, save_model, write_text
from tests.running.test_blockwise import edit_tensors

SAMPLES, LENGTH = 40, 64
CALIBRATED = {"calibration": "text.txt", "samples": SAMPLES, "sample_length": LENGTH}
needs_loader = pytest.mark.skipif(
    not transformers.utils.is_compressed_tensors_available(), reason="needs compressed-tensors"
)


@pytest.fixture(autouse=True)
def _beside_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(write_text(tmp_path / "text.txt").parent)


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model")


def calibration_of(folder, samples=SAMPLES):
    text = Text.checked("calibration", "text.txt", samples, LENGTH)
    return Calibration(folder, open_source(folder).tensors, text)


def gathered(folder, names):
    calibration = calibration_of(folder)
    with calibration.running(names, Meter(lambda done, total: None, 0)):
        return {
            name: calibration.inputs_of(name) for name in sorted(names, key=calibration.turn_of)
        }


def inputs_by_hooks(folder, is_wanted):
    """For each module, all the rows that it is called with, in float64."""
    network, rows = load(folder), {}
    for name, module in network.named_modules():
        if is_wanted(name, module):
            module.register_forward_pre_hook(
                lambda _, given, name=name: rows.update({name: [x.flatten(0, -2) for x in given]})
            )
    network(calibration_of(folder).samples, use_cache=False)
    return network, rows


def is_layer(name, module):
    return isinstance(module, torch.nn.Linear | transformers.pytorch_utils.Conv1D)


def assert_is_hessian_of(inputs, x):
    expected = (x.double().T @ x.double() / len(x)).numpy()
    assert inputs.observer.count == len(x)
    np.testing.assert_allclose(inputs.observer.hessian, expected, atol=1e-4 * expected.max())


def kls(source, *outputs):
    result = evaluate(source, outputs, text="text.txt", samples=8, sample_length=LENGTH)
    return [score.kl for score in result.quantized]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "falcon", "opt", "gemma2", "phi3"])
def test_each_layer_gets_its_own_inputs(model_type, tmp_path):
    folder = save_model(tmp_path / "model", model_type, tie_word_embeddings=False)
    _, rows = inputs_by_hooks(folder, is_layer)
    found = gathered(folder, [f"{name}.weight" for name in rows])
    assert "lm_head.weight" in found
    for name, (x,) in rows.items():
        assert_is_hessian_of(found[f"{name}.weight"], x)
        assert found[f"{name}.weight"].is_transposed == (".c_" in name)


def test_layers_with_one_input_share_an_observer(model):
    roles = [f"self_attn.{role}" for role in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    found = gathered(model, [f"model.layers.1.{role}_proj.weight" for role in roles])
    observers = [inputs.observer for inputs in found.values()]
    assert [observers.index(observer) for observer in observers] == [0, 0, 0, 3, 4, 4, 6]


def test_an_expert_gets_the_tokens_that_are_routed_to_it(tmp_path):
    folder, block = save_model(tmp_path / "model", "qwen3_moe"), "model.layers.1.mlp.experts"
    network, rows = inputs_by_hooks(folder, lambda name, module: name == block)
    x, routes, _ = rows[block]
    names = [f"{block}.{e}.{role}_proj.weight" for e in range(4) for role in ("gate", "up", "down")]
    found = gathered(folder, names)
    for expert, matrix in enumerate(network.get_submodule(block).gate_up_proj):
        own = x[(routes == expert).any(1)]
        gate, up = (own @ matrix.T).chunk(2, 1)
        for role, inputs in (("gate", own), ("up", own), ("down", gate * gate.sigmoid() * up)):
            assert_is_hessian_of(found[f"{block}.{expert}.{role}_proj.weight"], inputs)


def test_an_expert_that_is_given_zeros_for_the_tokens_of_others(tmp_path):
    folder = save_model(tmp_path / "model", "llama4_text", num_hidden_layers=1)
    block = "model.layers.0.feed_forward.experts"
    _, rows = inputs_by_hooks(folder, lambda name, module: name == block)
    found = gathered(folder, [f"{block}.{expert}.up_proj.weight" for expert in range(4)])
    for inputs, x in zip(found.values(), rows[block][0].chunk(4), strict=True):
        assert not inputs.is_transposed
        assert 0 < inputs.observer.count < len(x)
        assert_is_hessian_of(inputs, x[x.any(1)])


@needs_loader
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"scheme": "int3", "asymmetric": True, "group_size": 32}),
        ("llama", {"scheme": "fp8"}),
        ("gpt2", {"layer": "*=int4", "group_size": 32}),
        ("gpt2", {"layer": "*=int4", "group_size": "channel", "asymmetric": True}),
    ],
)
def test_transformers_finds_less_error_in_each_layer(model_type, options, tmp_path):
    folder = save_model(tmp_path / "model", model_type)
    source, rows = inputs_by_hooks(folder, is_layer)
    compress(folder, "plain", clip_search=True, **options)
    summary = compress(folder, "calibrated", **options, **CALIBRATED)
    assert summary.calibration == (SAMPLES, LENGTH)
    assert ("lm_head" in summary.schemes) == (model_type == "llama")
    networks = load("calibrated"), load("plain")
    for name in summary.schemes:
        x, exact = rows[name][0], source.get_submodule(name)
        ours, plain = ((n.get_submodule(name)(x) - exact(x)).square().sum() for n in networks)
        assert 0 < ours < 0.97 * plain, name


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"scheme": "nvfp4"}),
        ("llama", {"scheme": "mxfp4"}),
        ("llama", {"scheme": "fp8", "group_size": "128x128"}),
        ("gemma2", {"embeddings": "int4"}),
        ("mixtral", {}),
        ("deepseek_v3", {"group_size": 32}),
        ("gpt_oss", {"scheme": "mxfp4"}),
    ],
)
def test_the_model_is_closer_and_no_matrix_is_missed(model_type, options, tmp_path):
    folder = save_model(tmp_path / "model", model_type, num_hidden_layers=1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        plain = compress(folder, "plain", **options)
        calibrated = compress(folder, "calibrated", **options, **CALIBRATED)
    assert not [warning for warning in caught if "no token" in str(warning.message)]
    assert calibrated.parts == plain.parts
    ours, theirs = kls(folder, "calibrated", "plain")
    assert ours < 0.9 * theirs


@pytest.mark.parametrize(
    ("model_type", "mix"), [("llama", "q4_k_m"), ("qwen3", "q4_0"), ("gpt2", "q2_k")]
)
def test_gguf(model_type, mix, tmp_path):
    pytest.importorskip("gguf")
    folder = save_model(tmp_path / "model", model_type, hidden_size=256, num_hidden_layers=1)
    plain = compress(folder, "plain.gguf", mix)
    summary = compress(folder, "calibrated.gguf", mix, **CALIBRATED)
    assert summary.advice is None
    assert (plain.advice is not None) == (mix == "q2_k")
    ours, theirs = kls(folder, "calibrated.gguf", "plain.gguf")
    assert ours < 0.8 * theirs
    options = "-f", "text.txt", "-c", 32, "--chunks", 1
    assert llama_cpp.run("perplexity", "-m", "calibrated.gguf", *options).returncode == 0


@needs_loader
def test_a_tied_head_that_is_stored_twice_stays_tied(tmp_path):
    folder = save_model(tmp_path / "model", tie_word_embeddings=True)
    compress(folder, "once", embeddings="int4", **CALIBRATED)
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
    compress(folder, "twice", embeddings="int4", **CALIBRATED)
    tokens = torch.arange(3, 30)[None]
    assert torch.equal(load("twice")(tokens).logits, load("once")(tokens).logits)


def test_an_expert_without_tokens_is_searched_and_named(tmp_path):
    folder = save_model(tmp_path / "model", "mixtral", num_hidden_layers=1, num_local_experts=8)
    with pytest.warns(UserWarning, match=r"no token of the text reached \d+ .*experts\.\d\.w1"):
        summary = compress(folder, "out", calibration="text.txt", samples=1, sample_length=2)
    plain = compress(folder, "plain")
    # Two tokens reach at most four of them.
    better = [name for name, snr in summary.snr_db.items() if snr > plain.snr_db[name]]
    assert len({name.split(".")[5] for name in better if "experts" in name}) >= 4
    # Nor may the few rows of the others lead them astray.
    assert all(snr > plain.snr_db[name] - 3 for name, snr in summary.snr_db.items())


def test_it_is_repeatable(model, tmp_path):
    for out in "first", "second":
        compress(model, out, **CALIBRATED)
    first, second = (tmp_path / out / "model.safetensors" for out in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize("size", [None, 260_000])
def test_one_block_is_in_memory_at_a_time(model, size, monkeypatch):
    held, most = set(), []
    put = Filling.put

    def counting_put(filling, values):
        (held.discard if values.is_meta else held.add)(filling.tensor.name)
        most.append(len({name.split(".")[2] for name in held if ".layers." in name}))
        return put(filling, values)

    monkeypatch.setattr(Filling, "put", counting_put)
    compress(model, "out", size=size, **CALIBRATED)
    assert (max(most), held) == (1, set())


@pytest.mark.parametrize(
    ("out", "options"), [("out", {"ignore": "lm_head"}), ("out.gguf", {"size": 200_000})]
)
def test_progress_moves_evenly_to_its_end(model, out, options):
    calls = []
    compress(model, out, progress=lambda *call: calls.append(call), **options, **CALIBRATED)
    done, totals = np.array(calls).T
    assert (done[0], {done[-1]}) == (0, set(totals))
    assert 0 <= np.diff(done).min() <= np.diff(done).max() < done[-1] / 3


@pytest.mark.parametrize(
    ("size", "step"), [(None, "quantize"), (260_000, "quantize"), (260_000, "fill")]
)
def test_a_lack_of_memory_is_named_wherever_it_shows(model, size, step, monkeypatch, tmp_path):
    def exhaust(*_):
        torch.empty(1 << 60, dtype=torch.uint8)

    def progress(*_):
        monkeypatch.setattr(Filling if step == "fill" else LayerInputs, step, exhaust)

    with pytest.raises(MemoryError, match="give fewer --samples"):
        compress(model, "out", size=size, progress=progress, **CALIBRATED)
    assert not (tmp_path / "out").exists()


def test_the_command_takes_chats(cli, model, tmp_path):
    chats = [[{"role": "user", "content": part}] for part in TEXT.split("\n\n")]
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": c}) for c in chats))
    options = "--calibration", "chats.jsonl", "--samples", 3, "--sample-length", 50
    assert "Calibrated on 3 x 50 tokens" in cli("compress", model, "out", "-s", "int3", *options)
    assert cli.stderr == ""


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("out --calibration empty.txt", "empty.txt has no text"),
        ("out --calibration absent.txt", "no text file named 'absent.txt'"),
        ("out --calibration short.txt", "short.txt is too short"),
        ("out.gguf --calibration text.txt --samples 5000", "5,000 x 128 are needed"),
        ("out --calibration text.txt --sample-length 4096", "the model's context of 128"),
        ("out --samples 4", "--samples needs a text to run the model on: give --calibration"),
        ("out.gguf --calibration text.txt --imatrix text.txt", "leave out --imatrix"),
    ],
)
def test_bad_options_are_refused_before_any_work(
    cli, model, arguments, error, tmp_path, monkeypatch
):
    (tmp_path / "empty.txt").write_text(" \n")
    (tmp_path / "short.txt").write_text("A few words.")
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(Meter, "__init__", None)
    assert error in cli.fails("compress", model, *arguments.split())
    assert set(tmp_path.iterdir()) == before


def test_a_text_stands_for_an_importance_file_unless_the_source_is_gguf(cli, model):
    pytest.importorskip("gguf")
    assert compress(model, "small.gguf", "q2_k_s", **CALIBRATED).scheme == "q2_k_s"
    compress(model, "float.gguf", "f16")
    assert "give --imatrix" in cli.fails(
        "compress", "float.gguf", "o.gguf", "--calibration=text.txt"
    )


def test_a_model_that_is_not_causal_is_refused(cli, model, tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 700}
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).save_pretrained(model)
    error = cli.fails("compress", model, "out", "--calibration", "text.txt")
    assert "cannot be run as a causal language model" in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("model.embed_tokens.weight", np.nan, r"embed_tokens.weight holds NaN at index \(0, 0\)"),
        ("model.layers.1.mlp.up_proj.weight", np.nan, r"1.mlp.up_proj.weight holds NaN"),
        ("model.layers.1.input_layernorm.weight", np.inf, "outputs of its block 1 are not finite"),
    ],
)
@pytest.mark.parametrize("size", [None, 260_000])
def test_values_that_are_not_finite(model, name, value, error, size, tmp_path):
    edit_tensors(model, lambda t: t.update({name: np.full_like(t[name], value)}))
    with pytest.raises(ValueError, match=error):
        compress(model, "out", size=size, **CALIBRATED)
    assert not (tmp_path / "out").exists()


def test_an_output_that_holds_the_text_is_not_replaced(model, tmp_path):
    compress(model, "out")
    text = write_text(tmp_path / "out" / "vocab.txt")
    with pytest.raises(ValueError, match="holds the calibration text"):
        compress(model, "out", calibration=text, force=True)
