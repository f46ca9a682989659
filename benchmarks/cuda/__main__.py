"""`python -m benchmarks.cuda [FILTER] [--json FILE]`."""

import sys

import torch

from benchmarks.__main__ import main
from benchmarks.cuda import suites

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("These benchmarks need an NVIDIA GPU, and a CUDA build of torch.")
    print(f"{torch.cuda.get_device_name()}. Each time is that of ten calls.")
    main(suites, "python -m benchmarks.cuda")
