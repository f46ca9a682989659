"""What the release of format version 1 pickled still loads, and gives the results that it gave."""

import pickle
from pathlib import Path

import pytest

import nbquant as nq
from tests.data.make_pickles import CODES, OUT, X, layers, modules
from tests.support import assert_same

DATA = Path(__file__).with_name("data")


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads((DATA / "layers_version_1.pickle").read_bytes())


@pytest.mark.parametrize("name", layers())
def test_layers(pickled, name):
    layer, codes = pickled["layers"][name]
    assert repr(layer) == repr(layers()[name])
    for each in layer, layers()[name], pickle.loads(pickle.dumps(layer)):
        assert_same(each(CODES, OUT).codes, codes)


def test_functions_and_classes(pickled):
    assert len(pickled["functions"]) > 20
    for name, partial in pickled["functions"].items():
        assert partial.func is getattr(nq, name)


def test_torch_modules_and_their_state():
    torch = pytest.importorskip("torch")
    saved, x = torch.load(DATA / "torch_version_1.pt", weights_only=False), torch.from_numpy(X)
    for name, new in modules().items():
        module, state, y = saved[name]
        new.load_state_dict(state)
        for each in module, new.eval():
            assert torch.equal(each(x), y)
        unused = saved["unused"][name]
        unused(x), unused(2 * x)
        assert torch.equal(unused.eval()(x), y)
