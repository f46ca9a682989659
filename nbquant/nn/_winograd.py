"""Winograd's F(4x4, 3x3): 36 products for 16 outputs of a channel pair, in place of 144.

    Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A

for a filter `g` and a 6x6 tile `d`. Summed over channels, each of the 36 elementwise products is a
matrix product, which BLAS does. The kernels stay on one thread, like those of `_columns`.
"""

import functools
import operator
from typing import Any, TypeAlias

import numpy as np

from nbquant._lanes import Buffer, Lanes, traced, where
from nbquant.cpu._compiler import bind
from nbquant.cpu._launch import launch
from nbquant.cpu._target import WIDTH
from nbquant.nn._window import Window
from nbquant.nn._workspace import workspace

Matrix: TypeAlias = list[list[float]]

#: The sides of a tile of outputs, and of the tile of inputs under it.
SIDE, _INPUT_SIDE = 4, 6
POINTS = _INPUT_SIDE**2

# Polynomials are evaluated at these points and at infinity. They round less than the usual ±2.
_NODES = np.array([0, 1, -1, 0.5, -2])


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_NODES, terms, increasing=True), np.eye(terms)[-1]])


def _matrices() -> tuple[Matrix, np.ndarray, Matrix]:
    """Aᵀ, G and Bᵀ. The denominators of interpolation go to G, which leaves the others exact."""
    others = [np.delete(_NODES, index) for index in range(len(_NODES))]
    numerators = [[*np.poly(roots)[::-1].tolist(), 0] for roots in others]
    denominators = [np.prod(node - roots) for node, roots in zip(_NODES, others, strict=True)]
    filters = _evaluation(3) / np.array([*denominators, 1])[:, None]
    return _evaluation(SIDE).T.tolist(), filters, [*numerators, np.poly(_NODES)[::-1].tolist()]


_A_T, _G, _B_T = _matrices()


def transform_filters(w: np.ndarray, groups: int) -> np.ndarray:
    """`(36, groups, in_channels, out_channels)`, where the last two are those of one group."""
    transformed = workspace("filters", w.size // 9 * POINTS, w.dtype).reshape(POINTS, -1)
    np.matmul(np.kron(_G, _G).astype(w.dtype), w.reshape(-1, 9).T, out=transformed)
    return transformed.reshape(POINTS, groups, -1, w.shape[1]).mT


def convolve(
    filters: np.ndarray, bias: np.ndarray, x: np.ndarray, y: np.ndarray, window: Window
) -> None:
    """Fills `y`. It and `x` are dense and interleaved."""
    down, across = (-(-positions // SIDE) for positions in window.positions)
    tiles, groups = len(x) * down * across, filters.shape[1]
    memory = workspace("matrix", POINTS * tiles * (x.shape[1] + y.shape[1]), x.dtype)
    parts = np.split(memory, [POINTS * tiles * x.shape[1]])
    inputs, products = (part.reshape(POINTS, tiles, groups, -1) for part in parts)
    grid, padding = (tiles, down, across), (window.rows.before, window.columns.before)
    launch(1, 0, bind(_visit_tiles, grid, padding, x.shape[1:], x, inputs, None))
    np.matmul(inputs.swapaxes(1, 2), filters, out=products.swapaxes(1, 2))
    launch(1, 0, bind(_visit_tiles, grid, (0, 0), y.shape[1:], y, products, bias))


def _visit_tiles(
    task: int, grid: Any, padding: Any, shape: Any, images: Any, points: Any, bias: Any
) -> None:
    """Transforms `images` into `points`, or, given a bias, `points` into `images`."""
    tiles, down, across = grid
    channels = shape[0]
    for tile in range(tiles):
        top, left = tile // across % down * SIDE - padding[0], tile % across * SIDE - padding[1]
        for channel in range(0, channels, WIDTH):
            corner = (tile // (down * across), top, left, channel, min(channels - channel, WIDTH))
            at = tile * channels + channel
            _transform(images, shape, corner, points, at, tiles * channels, bias)


@traced
def _transform(
    images: Buffer, shape: Any, corner: Any, points: Buffer, at: Lanes, pitch: Lanes, bias: Any
) -> None:
    channels, height, width = shape
    batch, top, left, channel, count = corner

    def pixel(position: int, side: int) -> tuple[Lanes, Lanes]:
        """Where the vector is, and how many lanes it has: none outside the image."""
        y, x = top + position // side, left + position % side
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        return ((batch * height + y) * width + x) * channels + channel, where(inside, count, 0)

    if bias is None:
        places = [pixel(position, _INPUT_SIDE) for position in range(POINTS)]
        tile = [images.load(index, WIDTH, lanes) for index, lanes in places]
        for point, value in enumerate(_on_both_sides(_B_T, tile)):
            points.store(at + point * pitch, value, count)
    else:
        tile = [points.load(at + point * pitch, WIDTH, count) for point in range(POINTS)]
        addend = bias.load(channel, WIDTH, count)
        for position, value in enumerate(_on_both_sides(_A_T, tile)):
            index, lanes = pixel(position, SIDE)
            images.store(index, value + addend, lanes)


def _on_both_sides(matrix: Matrix, square: list[Lanes]) -> list[Lanes]:
    """`matrix @ square @ matrix.T`, for a square that is listed row by row."""
    for _ in range(2):
        lines = [
            square[start : start + _INPUT_SIDE] for start in range(0, len(square), _INPUT_SIDE)
        ]
        square = [_combination(factors, line) for factors in matrix for line in lines]
    return square


def _combination(factors: list[float], values: list[Lanes]) -> Lanes:
    terms = (value * factor for factor, value in zip(factors, values, strict=True) if factor)
    return functools.reduce(operator.add, terms)
