"""Error feedback as the textbook has it, in float64, and inputs to try it on."""

import numpy as np

from tests import oracle


def inputs(rows, columns, seed=0):
    """Correlated features of unequal sizes, as a layer's are."""
    rng = np.random.default_rng(seed)
    mixing = rng.standard_normal((columns, columns)) / np.arange(1, columns + 1)[:, None] ** 0.6
    return rng.standard_normal((rows, columns)) @ mixing * rng.lognormal(0, 0.7, columns)


def hessian_of(x):
    return x.T @ x / len(x)


def output_error(w, values, hessian):
    """For each row."""
    lost = w.astype(np.float64) - values.astype(np.float64)
    return (lost @ hessian * lost).sum(-1)


def weighted_error(w, qp, importance):
    """For each block."""
    lost = oracle.fake_quantize(oracle.widened(w), qp).astype(np.float64) - w.astype(np.float64)
    terms = np.where(np.isfinite(w), lost, 0) ** 2 * importance
    return oracle.per_block(np.sum, terms, qp.axis, qp.block)


def with_feedback(w, hessian, rounded, damping=0.01):
    """The values that optimal brain quantization gives, the most important column first.

    `rounded` takes a whole weight to its values. Each row keeps plain rounding if that is better.
    """
    importance, weights = np.diag(hessian), w.astype(np.float64)
    inverse = np.linalg.inv(hessian + np.diag(damping * importance + 1e-4 * importance.mean()))
    plain, values = rounded(weights), np.zeros_like(weights)
    for column in np.argsort(importance, kind="stable")[::-1]:
        values[..., column] = rounded(weights)[..., column]
        shares = inverse[column] / inverse[column, column]
        weights = weights - (weights - values)[..., column, None] * shares
        inverse = inverse - np.outer(inverse[:, column], shares)
    is_better = output_error(w, values, hessian) < output_error(w, plain, hessian)
    return np.where(is_better[..., None], values, plain)
