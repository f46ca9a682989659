"""The GPU benchmarks, on CPU tensors: their contestants run, and do the same work."""

import pytest

torch = pytest.importorskip("torch")

from benchmarks.cuda import operations  # noqa: E402
from benchmarks.cuda.suites import gpu_bandwidth  # noqa: E402

SIZE = 2 * operations.COLUMNS


@pytest.mark.parametrize("name", operations.WITH_PEERS)
def test_peers_compute_what_we_do(name):
    operation = operations.WITH_PEERS[name](operations.data(SIZE, "cpu"))
    ours = operation.ours()
    if name.startswith("histogram"):
        ours = torch.from_numpy(ours.histogram)
    for peer in filter(None, (operation.builtin, operation.formula)):
        pairs = (result if isinstance(result, tuple) else (result,) for result in (ours, peer()))
        for actual, expected in zip(*pairs, strict=True):
            expected = expected.int_repr() if expected.is_quantized else expected
            # torch's operators multiply by a reciprocal, which moves a rare tie.
            assert actual.double().isclose(expected.double(), 1e-3, 1e-4).double().mean() > 0.99


def test_bandwidth_counts_the_bytes_that_must_move():
    contests = {case.name: case.prepare() for case in gpu_bandwidth.cases("cpu", (SIZE,))}
    for contest in contests.values():
        contest.ours()
    shares = [contests[name].work_ratio["copy"] for name in ("quantize", "fake-quantize backward")]
    assert shares == [5 / 8, 12 / 8]
