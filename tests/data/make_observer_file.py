"""Made saved_version_3.safetensors, which every release must open. Never write it again."""

from pathlib import Path

import numpy as np

import nbquant as nq

if __name__ == "__main__":
    stats = nq.InputObserver(hessian=True).update(np.float32([[1, 2], [3, 0], [np.nan, 1]]))
    nq.save(Path(__file__).with_name("saved_version_3.safetensors"), {"inputs": stats})
