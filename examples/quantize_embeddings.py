"""Calibrates an int8 quantizer for embeddings, saves it, and applies it to new embeddings.

Needs scikit-learn: `python examples/quantize_embeddings.py [FILE]`. The embeddings are the
principal components of handwritten digits, so nothing is downloaded.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

import nbquant as nq

NEIGHBOURS = 10


def calibrate(embeddings: np.ndarray, path: Path) -> None:
    """Gives each dimension its own range, from batches that need not fit in memory together."""
    observer = nq.MinMaxObserver(nq.Scheme("int8", axis=1))
    for batch in np.array_split(embeddings, 10):
        observer.update(batch)
    nq.save(path, {"embeddings": observer.qparams()})


def nearest(queries: np.ndarray, corpus: np.ndarray) -> np.ndarray:
    return np.argsort(-queries @ corpus.T, axis=1)[:, :NEIGHBOURS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default="embedding-quantizer.safetensors")
    path = parser.parse_args().file

    embeddings = normalize(PCA(32, random_state=0).fit_transform(load_digits().data))
    calibration, corpus, queries = np.split(embeddings.astype(np.float32), [500, 1600])
    calibrate(calibration, path)
    print(f"Calibrated on {len(calibration)} embeddings, and saved {path}")

    qp = nq.load(path)["embeddings"]
    codes = nq.quantize(corpus, qp)
    exact, found = nearest(queries, corpus), nearest(queries, nq.dequantize(codes, qp))
    recall = np.mean([np.isin(a, b) for a, b in zip(exact, found, strict=True)])
    print(f"{len(corpus)} other embeddings: {corpus.nbytes} bytes, or {codes.nbytes} as int8")
    print(f"Share of the {NEIGHBOURS} nearest neighbours that are still found: {recall:.1%}")


if __name__ == "__main__":
    main()
