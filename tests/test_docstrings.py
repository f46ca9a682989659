"""Every public function and class has an example, and the examples give what they show."""

import doctest
import importlib
import inspect
import json
from importlib.util import find_spec

import numpy as np
import pytest
from safetensors.numpy import save_file

import nbquant as nq

COMPAT = [f"compat.{name}" for name in ("caffe2", "deepspeed", "onnx", "pytorch")]
FRAMEWORKS = ["torch", "jax"]


def public_definitions():
    """By their public paths."""
    parts = ["nn", "checkpoint", *COMPAT, *filter(find_spec, FRAMEWORKS)]
    modules = [nq, *(importlib.import_module(f"nbquant.{part}") for part in parts)]
    return {
        f"{module.__name__}.{name}": value
        for module in modules
        for name in module.__all__
        if inspect.isclass(value := getattr(module, name)) or inspect.isfunction(value)
    }


def own_examples(path, value):
    namespace = {"np": np, "nq": nq}
    return doctest.DocTestParser().get_doctest(value.__doc__ or "", namespace, path, None, None)


def write_model(folder):
    """The folder that the examples of `nbquant.checkpoint` read."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    weight = np.sin(np.arange(64 * 128, dtype=np.float32)).reshape(64, 128)
    save_file({"model.layers.0.mlp.up_proj.weight": weight}, folder / "model.safetensors")


PUBLIC = public_definitions()


@pytest.mark.parametrize("path", PUBLIC)
def test_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if path.removeprefix("nbquant.checkpoint.") in ("evaluate", "Evaluation", "Score"):
        from tests.running.models import save_model, write_text

        save_model(tmp_path / "model", num_hidden_layers=1)
        write_text(tmp_path / "text.txt")
    elif path.startswith("nbquant.checkpoint."):
        write_model(tmp_path / "model")
    value, report, runner = PUBLIC[path], [], doctest.DocTestRunner(verbose=False)
    members = vars(value).items() if inspect.isclass(value) else ()
    for each in value, *(getattr(value, name) for name, _ in members if name[0] != "_"):
        if callable(each) or isinstance(each, property):
            runner.run(own_examples(path, each), out=report.append)
    assert not runner.failures, "".join(report)


def test_everything_public_has_an_example():
    lacking = {path for path, value in PUBLIC.items() if not own_examples(path, value).examples}
    assert lacking == set()
