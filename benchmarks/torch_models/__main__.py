import argparse
import importlib
import tempfile
import warnings
from pathlib import Path

from benchmarks import avx2, machine, torch_models

_MODELS = ("distilbert", "resnet", "generation", "tables")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.torch_models", description=torch_models.__doc__
    )
    parser.add_argument("--only", choices=_MODELS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    parser.add_argument("--no-errors", action="store_true", help="measure only times")
    options = parser.parse_args()
    if options.avx2:
        avx2.hold()
    import torch

    warnings.simplefilter("ignore")
    machine.match_torch_threads()
    print(machine.details(machine.describe(options.avx2)))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in [options.only] if options.only else _MODELS:
            module = importlib.import_module(f"{torch_models.__name__}.{name}")
            models = module.models()
            module.print_times(models, options.rounds)
            if not options.no_errors:
                module.print_errors(models, Path(folder))


main()
