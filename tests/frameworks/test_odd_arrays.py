"""What is not quite an array, outside torch, is read rightly or refused by name."""

import array
import collections
import ctypes

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbquant as nq
from nbquant._backend import dlpack

QP = nq.QParams("int8", 0.25)
X = np.arange(1, 13, dtype=np.float32).reshape(3, 4) / 8
ROUNDED = np.rint(X * 4) / 4
MASKED = np.ma.masked_greater(X, 1)


class Converts:
    """Like a table's column or a file's dataset, it is known to NumPy by `__array__` alone."""

    def __init__(self, convert):
        self._convert, self.shape = convert, convert().shape

    def __array__(self, dtype=None, copy=None):
        return self._convert()


class ForeignMasked(np.ndarray):
    mask = True


class Producer:
    """`edit` changes the description in each capsule."""

    def __init__(self, convert, edit=lambda tensor: None):
        self._convert, self._edit = convert, edit

    def __dlpack__(self, **options):
        capsule = self._convert().__dlpack__(**options)
        self._edit(dlpack.tensor_in(capsule))
        return capsule


@pytest.mark.parametrize(
    "x",
    [
        MASKED,
        [MASKED],
        (X[0], [MASKED[0, 0], 1.0, 2.0, np.ma.masked]),
        collections.deque(MASKED),
        Converts(lambda: MASKED),
        X.view(ForeignMasked),
    ],
)
def test_a_mask_is_never_dropped(x):
    for call in (nq.quantize, lambda x, _: nq.QParams("int8", x, block=1)):
        with pytest.raises(TypeError, match="must not be a masked array"):
            call(x, QP)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "view", [np.asmatrix, memoryview, lambda x: Converts(lambda: x), lambda x: Producer(lambda: x)]
)
def test_views_are_read_and_written(view):
    x = X.copy()
    assert_array_equal(nq.fake_quantize(view(x), QP), ROUNDED, strict=True)
    nq.fake_quantize(-X, QP, out=view(x))
    assert_array_equal(x, -ROUNDED)


@pytest.mark.parametrize("kind", [Converts, Producer])
def test_out_is_never_a_copy(kind):
    assert_array_equal(nq.fake_quantize(kind(X.copy), QP), ROUNDED)
    with pytest.raises(TypeError, match=f"out must share its memory, which this {kind.__name__}"):
        nq.fake_quantize(X, QP, out=kind(X.copy))


def test_lists_may_mix_anything_that_is_read():
    rows = [array.array("f", X[0]), [X[1, 0], *X[1, 1:].tolist()], Producer(lambda: X[2])]
    assert_array_equal(nq.fake_quantize(rows, QP), ROUNDED)
    rows.append(rows)
    with pytest.raises(ValueError, match="x must have at most 64 axes"):
        nq.quantize(rows, QP)


def setting(**fields):
    return lambda tensor: [setattr(tensor, name, value) for name, value in fields.items()]


def as_version_2(tensor):
    ctypes.c_uint32.from_address(ctypes.addressof(tensor) - 32).value = 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting(data=None), "it has no memory"),
        (setting(code=4), "type code 4 and 1 x 32 bits"),
        (setting(bits=8), "type code 2 and 1 x 8 bits"),
        (setting(code=0, bits=4), "type code 0 and 1 x 4 bits"),
        (setting(lanes=4), "4 x 32 bits"),
        (as_version_2, "version 2"),
    ],
)
def test_capsules_that_cannot_be_read(edit, message):
    with pytest.raises(TypeError, match=f"x must be an array that DLPack can share.*{message}"):
        nq.quantize(Producer(lambda: X, edit), QP)


def test_a_capsule_is_read_once():
    class Repeats(dlpack.Offer):
        def __dlpack_device__(self):
            return 1, 0

    x = Repeats(X.__dlpack__())
    assert_array_equal(nq.fake_quantize(x, QP), ROUNDED)
    with pytest.raises(TypeError, match="not an unused DLPack capsule"):
        nq.fake_quantize(x, QP)


@pytest.mark.parametrize("kind", ["csr_array", "coo_matrix", "dok_array", "lil_matrix"])
def test_sparse_matrices_are_refused(kind):
    x = getattr(pytest.importorskip("scipy.sparse"), kind)(X)
    with pytest.raises(TypeError, match=f"x must be an array of .*, not {kind}"):
        nq.quantize(x, QP)
    with pytest.raises(TypeError, match=f"out must share its memory, which this {kind}"):
        nq.fake_quantize(X, QP, out=x)


def test_jax_arrays_without_numbers_are_refused():
    jax = pytest.importorskip("jax")
    deleted, donated = jax.numpy.array(X), jax.numpy.array(X) + 0
    deleted.delete()
    jax.jit(lambda x: x + 1, donate_argnums=0)(donated)
    for x in deleted, donated, [deleted]:
        with pytest.raises(ValueError, match="x must not be a JAX array that was deleted"):
            nq.quantize(x, QP)
    with pytest.raises(TypeError, match="x must be an array of numbers, not of key"):
        nq.quantize(jax.random.split(jax.random.key(0)), QP)
    with pytest.raises(TypeError, match="not a JAX tracer"):
        jax.jit(lambda x: nq.quantize([x], QP))(X)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float4_e2m1fn])
def test_jax_codes_of_four_bits(dtype):
    values = np.float32([-6, -1, 0, 3, 4])
    codes = pytest.importorskip("jax").numpy.array(values).astype(dtype)
    assert_array_equal(nq.dequantize(codes[1:], nq.QParams(dtype, 0.5)), values[1:] / 2)


def test_jaxs_function_checks_what_it_converts():
    fake_quantize = pytest.importorskip("nbquant.jax").fake_quantize
    freed = pytest.importorskip("torch").ones(3, 4)[1:]
    freed.untyped_storage().resize_(0)
    for x, message in ([MASKED], "masked array"), (freed, "storage was freed"):
        with pytest.raises(TypeError, match=message):
            fake_quantize(x, QP)
    assert_array_equal(fake_quantize(list(X), QP), ROUNDED)


def test_dask_chunks_of_odd_types():
    da, sparse = pytest.importorskip("dask.array"), pytest.importorskip("scipy.sparse")
    x = da.from_array(X, chunks=2)
    with pytest.raises(TypeError, match="x must not have masked chunks"):
        nq.quantize(da.ma.masked_greater(x, 1), QP)
    for convert, message in (np.ma.masked_array, "masked array"), (sparse.csr_array, "csr_array"):
        chunks = x.map_blocks(convert, meta=X[:0, :0])
        with pytest.raises(TypeError, match=message):
            nq.quantize(chunks, QP).compute()
        with pytest.raises(TypeError, match=message):
            nq.MinMaxObserver(nq.Scheme("int8")).update(chunks)
