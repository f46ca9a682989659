"""Searches 100,000 packed vectors without expanding them, beside the same search in float32.

Needs scikit-learn and Pillow: `python examples/quantize_embeddings.py [FILE]`. The vectors are
patches of scikit-learn's two sample photographs, so nothing is downloaded.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.preprocessing import normalize

import nbquant as nq
from nbquant.nn import PackedLinear

VECTORS, QUERIES, NEIGHBOURS = 100_000, 200, 10
SCHEMES = {
    "int8": nq.Scheme("int8", "symmetric", axis=0),
    "int4": nq.Scheme("int4", block=32, scale_format="float16"),
}


def embeddings(count: int) -> np.ndarray:
    """Unit vectors of 256 values, whose dot product says how alike two patches are."""
    photographs = [image.mean(2, dtype=np.float32) for image in load_sample_images().images]
    patches = extract_patches_2d(
        np.vstack(photographs), (16, 16), max_patches=count, random_state=0
    )
    vectors = patches.reshape(count, -1)
    return normalize(vectors - vectors.mean(1, keepdims=True))


def search(score: Callable[[np.ndarray], np.ndarray], queries: np.ndarray) -> tuple[list, float]:
    """The neighbours of one query after another, and the median time to score all the vectors."""
    found, seconds = [], []
    for query in queries:
        start = time.perf_counter()
        scores = score(query)
        seconds.append(time.perf_counter() - start)
        found.append(np.argpartition(scores, -NEIGHBOURS)[-NEIGHBOURS:])
    return found, float(np.median(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default="embeddings.safetensors")
    path = parser.parse_args().file

    queries, corpus = np.split(embeddings(QUERIES + VECTORS), [QUERIES])
    # Each vector is a row of a layer's weight, so the layer's outputs are a query's scores.
    indexes = {
        name: PackedLinear(nq.quantize_dynamic(corpus, scheme), activations="int8")
        for name, scheme in SCHEMES.items()
    }
    nq.save(path, indexes)
    print(f"Saved two indexes of {len(corpus):,} vectors in {path}")

    exact, seconds = search(corpus.dot, queries)
    print(f"float32: {corpus.nbytes / 1e6:5.1f} MB, {1e3 * seconds:.2f} ms a query")
    for name, index in nq.load(path).items():
        found, seconds = search(index, queries)
        recall = np.mean([np.isin(a, b) for a, b in zip(exact, found, strict=True)])
        print(
            f"{name:>7}: {index.nbytes / 1e6:5.1f} MB, {1e3 * seconds:.2f} ms a query, "
            f"{recall:.1%} of the {NEIGHBOURS} nearest neighbours found"
        )


if __name__ == "__main__":
    main()
