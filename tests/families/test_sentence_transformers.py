"""sentence-transformers calls a model's `forward` directly, so its weights must be expanded."""

import pytest

pytest.importorskip("sentence_transformers")

import sentence_transformers
import torch
import transformers

from nbquant.checkpoint import compress
from tests.families import tiny

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "small", "models", "load"]
TEXTS = ["small models load", "load"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    plain, folder = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("sentence")
    tiny.save_random("BertModel", tiny.tiny_config("bert"), plain)
    transformers.BertTokenizer(vocab={w: i for i, w in enumerate(WORDS)}).save_pretrained(plain)
    load(plain).save(str(folder), create_model_card=False)
    return folder


def load(folder):
    return sentence_transformers.SentenceTransformer(str(folder), device="cpu")


@pytest.mark.parametrize(
    "options",
    [{}, {"embeddings": "int4"}, {"scheme": "int8", "activations": True}, {"scheme": "nvfp4"}],
    ids=repr,
)
def test_the_embeddings_are_those_of_the_weights(source, tmp_path, options):
    summary = compress(source, tmp_path / "out", **options)
    assert "sentence-transformers" in summary.loads_in
    original, model = load(source), load(tmp_path / "out")
    weights = model.state_dict()
    for name, weight in original.state_dict().items():
        torch.testing.assert_close(weights[name], weight, rtol=1 / 15 + 2**-7, atol=0)
    original.load_state_dict(weights)
    assert (model.encode(TEXTS) == original.encode(TEXTS)).all()


def test_two_schemes_are_said_not_to_load(source, tmp_path):
    summary = compress(source, tmp_path / "out", layer="query=int8")
    assert "one scheme" in summary.caveats["sentence-transformers"]
    with pytest.raises(AttributeError, match="weight"):
        load(tmp_path / "out").encode(TEXTS)
