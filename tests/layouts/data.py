"""Inputs that stress a block codec."""

import numpy as np


def rows_of_every_kind(width, seed=0):
    """Smooth rows at many magnitudes, rows on coarse grids (full of ties), and degenerate ones."""
    rng = np.random.default_rng(seed)
    smooth = rng.standard_normal((12, width)) * 10.0 ** np.arange(-8, 4)[:, None]
    grids = [rng.integers(-n, n + 1, (3, width)) / 4 for n in (1, 16, 24, 32, 254)]
    one_signed = np.abs(smooth[6:9]) + 3
    constant = np.array([[0.0], [1.0], [-2.5], [0.1]]) * np.ones(width)
    return np.vstack([smooth, *grids, one_signed, -one_signed, constant]).astype(np.float32)
