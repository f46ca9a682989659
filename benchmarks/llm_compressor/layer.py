"""llm-compressor's work on one layer, for `benchmarks.feedback`, in that library's own environment.

Its arguments are a folder, a task, a group size, a mapping and a number of threads. It reads
`weight.npy` and `statistic.npy` from the folder. Then for each line of input it either does the
task ("run") or writes the last result to `values.npy` ("save"), and answers "done".
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight
from llmcompressor.observers import Observer

#: Gives the quantized weight's values, which is no part of the timed work.
Result = Callable[[], torch.Tensor]


def solve(weight: torch.Tensor, hessian: torch.Tensor, args: QuantizationArgs) -> Result:
    """As `GPTQModifier` does by default. It too must copy both arrays, which are overwritten."""
    qparams = _observer("memoryless_minmax", args)(weight).get_qparams()
    batch = (weight, hessian, qparams["scale"], qparams["zero_point"])
    values, _, has_given_up = quantize_weight(*(torch.stack([a]) for a in batch), None, args)
    if has_given_up.any():
        sys.exit("llm-compressor could not factor the Hessian")
    return lambda: values[0]


def search(weight: torch.Tensor, importance: torch.Tensor, args: QuantizationArgs) -> Result:
    """With squared errors, where its default is their third power."""
    observer = _observer("imatrix_mse", args, norm=2, strict=True)
    observer._imatrix_sum, observer._imatrix_count = importance, torch.tensor(1)
    qparams = observer(weight).get_qparams()
    return lambda: fake_quantize(weight, qparams["scale"], qparams["zero_point"], args)


def _observer(name: str, args: QuantizationArgs, **options: object) -> Observer:
    return Observer.load_from_registry(name, base_name="weight", args=args, **options)


@torch.no_grad()
def main(folder: str, task: str, group: str, mapping: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    arrays = [torch.from_numpy(np.load(Path(folder, f"{n}.npy"))) for n in ("weight", "statistic")]
    is_symmetric = mapping == "symmetric"
    args = QuantizationArgs(
        num_bits=4, symmetric=is_symmetric, group_size=int(group), actorder="static"
    )
    for line in sys.stdin:
        if line == "run\n":
            result = {"solve": solve, "search": search}[task](*arrays, args)
        else:
            np.save(Path(folder, "values.npy"), result().numpy())
        print("done", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
