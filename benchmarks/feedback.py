"""One layer's calibration beside its peers, in time and in error: `python -m benchmarks.feedback`.

`make bench-feedback` first installs llm-compressor, which needs an environment of its own.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

import nbquant as nq
from benchmarks import ggml, machine
from benchmarks.compiled import compiled
from benchmarks.data import SHAPE, as_torch, normal
from benchmarks.harness import Call, Case, Contest, MissingPeerError, measure
from benchmarks.tables import ratio_text

PEER_PYTHON = Path(f"{sys.prefix}-llmcompressor", "bin", "python")
_PEER_SCRIPT = Path(__file__).with_name("llm_compressor") / "layer.py"
_LAYERS = ((576, 1536), (1536, 576), (2048, 2048), (4096, 4096))
#: The rows of input behind a Hessian, for each of its columns, and those in one batch.
_ROWS_PER_COLUMN, _BATCH = 4, 2048


class Side(NamedTuple):
    call: Call
    #: From the call's result to what is judged, outside the timing.
    values: Callable[[Any], Any] = np.asarray


class Trial(NamedTuple):
    ours: Side
    peers: dict[str, Side]
    #: Of a side's values: a root mean square, relative to that of the right ones.
    error: Callable[[np.ndarray], float]


def trials() -> Iterator[tuple[str, float, Callable[[contextlib.ExitStack], Trial]]]:
    """Each has a name, a target for the ratio, and a function that prepares it."""
    for mapping, group in ("symmetric", 32), ("affine", 128):
        scheme = nq.Scheme("int4", mapping, block=group)
        yield f"range search, {mapping} groups of {group}", 1, partial(range_search, scheme)
    for width in 576, 1536, 4096:
        yield f"Hessian, {_BATCH} x {width}", 1, partial(hessian_update, width)
    for shape in _LAYERS:
        yield "error feedback, {} x {}".format(*shape), 3, partial(error_feedback, shape)


def inputs(rows: int, width: int) -> np.ndarray:
    """Features of unequal sizes with a few strong directions in common, as a layer's are."""
    rng, rank = np.random.default_rng(1), width // 4
    mixing = rng.standard_normal((rank, width), np.float32)
    mixing /= np.arange(1, rank + 1, dtype=np.float32)[:, None] ** 0.6
    x = rng.standard_normal((rows, rank), np.float32) @ mixing
    x += 0.5 * rng.standard_normal((rows, width), np.float32)
    return x * rng.lognormal(0, 0.7, width).astype(np.float32)


def range_search(scheme: nq.Scheme, stack: contextlib.ExitStack) -> Trial:
    w, importance = normal(), np.exp(normal(SHAPE[1:], seed=1))
    peers = {"torch.compile": _compiled_search(w, importance, scheme)}
    with _unless_missing():
        peers["llm-compressor"] = _llm_compressor(stack, "search", w, importance, scheme)
    if scheme.block == 32 and ggml.build():
        encode = partial(ggml.encode, w, "q4_0", importance)
        peers["ggml's q4_0"] = Side(encode, partial(ggml.decode, layout="q4_0"))

    def size(x: np.ndarray) -> float:
        return np.sqrt((x**2).sum(0, np.float64) @ importance)

    ours = partial(nq.choose_qparams, w, scheme, importance=importance)
    return Trial(Side(ours, partial(nq.fake_quantize, w)), peers, lambda y: size(y - w) / size(w))


def _compiled_search(w: np.ndarray, importance: np.ndarray, scheme: nq.Scheme) -> Side:
    """The 21 ranges that nbquant begins with, in one graph."""
    import torch

    def search(x: Any, weights: Any, shares: Any) -> tuple[Any, Any]:
        lo, hi = x.amin(-1, True).clamp(max=0), x.amax(-1, True).clamp(min=0)
        if scheme.mapping == "symmetric":
            scale = torch.maximum(-lo, hi) / 7.5
            zero = torch.zeros_like(scale)
        else:
            scale = (hi - lo) / 15
            zero = -8 - (lo / scale).round()
        x, scales, zeros = x[..., None, :], (scale * shares)[..., None], zero[..., None]
        lost = (((x / scales).round() + zeros).clamp(-8, 7) - zeros) * scales - x
        return scale * shares[(lost * lost * weights).sum(-1).argmin(-1, True)], zero

    def values(found: tuple[Any, Any]) -> np.ndarray:
        scale, zero = (array[..., 0].numpy() for array in found)
        return nq.fake_quantize(w, nq.QParams("int4", scale, zero, block=scheme.block))

    x, weights = as_torch(w).view(len(w), -1, scheme.block), as_torch(importance)
    arguments = x, weights.view(-1, 1, scheme.block), torch.linspace(1, 0.5, 21)
    return Side(compiled(search, *arguments), values)


def hessian_update(width: int, stack: contextlib.ExitStack) -> Trial:
    """One more batch. torch adds it in place, in float32, and does not look for NaN."""
    import torch

    x, stats = inputs(_BATCH, width), nq.InputObserver(hessian=True)
    exact = (wide := x.astype(np.float64)).T @ wide / len(x)
    tensor, total = as_torch(x), torch.zeros(width, width)
    theirs = Side(
        partial(total.addmm_, tensor.T, tensor),
        lambda total: (total * (exact.trace() / total.trace().item())).numpy(),
    )
    return Trial(
        Side(partial(stats.update, x), lambda stats: stats.hessian),
        {"torch": theirs},
        lambda hessian: np.linalg.norm(hessian - exact) / np.linalg.norm(exact),
    )


def error_feedback(shape: tuple[int, int], stack: contextlib.ExitStack) -> Trial:
    """From a weight and a Hessian to the quantized weight. The error is of the layer's outputs."""
    w, x = normal(shape), inputs(_ROWS_PER_COLUMN * shape[1], shape[1])
    hessian = x.T @ x / len(x)
    scheme = nq.Scheme("int4", "symmetric", block=64 if shape[1] % 128 else 128)

    def size(y: np.ndarray) -> float:
        return np.sqrt((y @ hessian * y).sum(dtype=np.float64))

    peers = {}
    with _unless_missing():
        peers["llm-compressor"] = _llm_compressor(stack, "solve", w, hessian, scheme)
    ours = partial(nq.quantize_dynamic, w, scheme, hessian=hessian)
    return Trial(Side(ours, lambda q: nq.dequantize(*q)), peers, lambda y: size(y - w) / size(w))


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except MissingPeerError as error:
        print(error, file=sys.stderr)


def _llm_compressor(
    stack: contextlib.ExitStack, task: str, w: np.ndarray, statistic: np.ndarray, scheme: nq.Scheme
) -> Side:
    """A process that holds the arrays, so that a call costs only a line through a pipe."""
    if not PEER_PYTHON.exists():
        raise MissingPeerError(f"no {PEER_PYTHON}: `make bench-feedback` installs llm-compressor")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    np.save(folder / "weight.npy", w)
    np.save(folder / "statistic.npy", statistic)
    arguments = folder, task, scheme.block, scheme.mapping, numba.config.NUMBA_NUM_THREADS
    command = list(map(str, (PEER_PYTHON, _PEER_SCRIPT, *arguments)))
    process = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )

    def ask(request: str) -> None:
        print(request, file=process.stdin, flush=True)
        # The library's log is on the same pipe.
        if "done\n" not in process.stdout:
            raise RuntimeError(f"{_PEER_SCRIPT.name} ended with status {process.wait()}")

    def values(_: None) -> np.ndarray:
        ask("save")
        return np.load(folder / "values.npy")

    return Side(partial(ask, "run"), values)


def rows(name: str, target: float, trial: Trial, rounds: int) -> Iterator[tuple[str, ...]]:
    """One for each peer. Bold marks a missed target."""
    sides = {"nbquant": trial.ours} | trial.peers
    errors = {who: f"{trial.error(side.values(side.call())):.3g}" for who, side in sides.items()}
    contest = Contest(trial.ours.call, {who: side.call for who, side in trial.peers.items()})
    result = measure(Case(name, target, lambda: contest), rounds)
    figures = {who: (f"{1e3 * result.seconds[who]:.1f}", errors[who]) for who in sides}
    for peer, ratio in result.ratios.items():
        text = ratio_text(ratio) if ratio >= target else f"**{ratio_text(ratio)}**"
        yield name, *figures["nbquant"], peer, *figures[peer], text, f"{target:g}x"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.feedback", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex for the case")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    chosen = [trial for trial in trials() if re.search(options.filter, trial[0])]
    if not chosen:
        parser.error(f"no case matches {options.filter!r}")
    warnings.simplefilter("ignore")
    machine.match_torch_threads()
    print(machine.details(machine.describe(False)), end="\n\n")
    print("| Case | ms | Error | Beside | Its ms | Its error | Ratio | Target |")
    print("|---|--:|--:|---|--:|--:|--:|--:|")
    for name, target, prepare in chosen:
        with contextlib.ExitStack() as stack:
            trial = prepare(stack)
            for row in rows(name, target, trial, options.rounds) if trial.peers else ():
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
