"""What tools read of the API is true: its paths, its annotations, and the names in its pickles."""

import copy
import dataclasses
import inspect
import io
import pickle
import pydoc
import typing

import pytest

import nbquant as nq
from nbquant._arithmetic.equation import ARITHMETICS
from nbquant._arithmetic.rounding import ROUNDINGS
from nbquant._arithmetic.scales import MAPPINGS, SCALE_RULES, SCALE_SOURCES
from nbquant._base import typing as types
from nbquant._base.dtypes import COMPUTE_DTYPE
from nbquant._observers.range_search import METHODS
from nbquant._values.qparams import SCALE_FORMATS
from nbquant.nn._output import REQUANTIZATIONS
from tests.data.make_pickles import CODES, OUT, X, layers, modules
from tests.support import assert_same
from tests.test_docstrings import PUBLIC

REBUILDERS = {"nbquant._rebuild_observer", "nbquant._rebuild_qparams"}


@pytest.mark.parametrize(
    ("alias", "table"),
    [
        (types.Rounding, ROUNDINGS),
        (types.Arithmetic, ARITHMETICS),
        (types.MappingName, MAPPINGS),
        (types.ScaleRule, SCALE_RULES),
        (types.ScaleSource, SCALE_SOURCES),
        (types.LayoutName, nq.LAYOUTS),
        (types.ClipMethod, METHODS),
        (types.Requantization, REQUANTIZATIONS),
        (types.FloatName, [dtype.name for dtype in COMPUTE_DTYPE]),
        (types.ScaleFormatName, [dtype.name for dtype in SCALE_FORMATS]),
    ],
)
def test_a_literal_has_the_names_of_its_table(alias, table):
    assert set(typing.get_args(alias)) == set(table)


def test_replace_declares_the_arguments_of_scheme():
    (changes,) = typing.get_args(typing.get_type_hints(nq.Scheme.replace)["changes"])
    arguments = typing.get_type_hints(nq.Scheme.__init__)
    del arguments["return"]
    assert typing.get_type_hints(changes) == arguments


def test_the_exported_types():
    assert all(isinstance(format, nq.Format) for format in (nq.int8, nq.float8_e5m2, nq.nf4))
    assert issubclass(nq.HistogramObserver, nq.Observer)


@pytest.mark.parametrize("path", PUBLIC)
def test_a_definition_goes_by_its_public_path(path):
    value = PUBLIC[path]
    assert f"{value.__module__}.{value.__qualname__}" == path
    assert f"in module {value.__module__}\n" in pydoc.render_doc(value, renderer=pydoc.plaintext)
    assert pickle.loads(pickle.dumps(value)) is value
    typing.get_type_hints(value)
    if inspect.isfunction(value):
        assert f"def {value.__name__}(" in inspect.getsource(value)


def round_trip(value):
    """A copy through a pickle, which must name only public things of the package."""
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("nbquant"):
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    result = Unpickler(io.BytesIO(pickle.dumps(value))).load()
    assert names <= PUBLIC.keys() | REBUILDERS
    return result


@pytest.mark.parametrize("value", [nq.int4, nq.float8_e5m2, nq.nf4, nq.NVFP4, OUT], ids=repr)
def test_pickles_of_values(value):
    assert round_trip(value) == value


def test_pickles_of_codes_and_observers():
    assert_same(round_trip(CODES).codes, CODES.codes)
    for kind in nq.MinMaxObserver, nq.MovingAverageObserver, nq.HistogramObserver:
        observer = kind(nq.Scheme("int8")).update(X)
        assert round_trip(observer).qparams() == observer.qparams()
    stats = nq.InputObserver(hessian=True).update(X)
    assert_same(round_trip(stats).hessian, stats.hessian)


@pytest.mark.parametrize("name", layers())
def test_pickles_of_layers(name):
    layer = layers()[name]
    layer.note, codes = "kept", layer(CODES, OUT).codes
    for each in round_trip(round_trip(layer)), copy.deepcopy(layer):
        assert (repr(each), each.note) == (repr(layer), "kept")
        assert_same(each(CODES, OUT).codes, codes)
        assert_same(each.accumulate(CODES), layer.accumulate(CODES))


def test_pickles_of_torch_modules():
    x = pytest.importorskip("torch").from_numpy(X)
    for module in modules().values():
        round_trip(module)
        module(x), module(2 * x)
        assert round_trip(module.eval())(x).equal(module(x))


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(nq.Scheme)][2:])
def test_a_scheme_from_before_a_field_was_added(field, monkeypatch):
    scheme = nq.Scheme("int8")
    state = {name: value for name, value in scheme.__getstate__().items() if name != field}
    with monkeypatch.context() as patch:
        patch.setattr(nq.Scheme, "__getstate__", lambda self: state)
        data = pickle.dumps(scheme)
    loaded = pickle.loads(data)
    assert loaded == scheme
    assert nq.choose_qparams(X, loaded) == nq.choose_qparams(X, scheme)


def test_scalar_functions_pickle_by_public_names():
    functions = nq.scalar_functions("int8")
    assert b"nbquant._" not in (pickled := pickle.dumps(functions))
    assert pickle.loads(pickled) == functions
    assert "zero_point" in functions.quantize.__doc__
