"""The Hadamard transform as torch's products of matrices, on any device."""

from collections.abc import Callable
from typing import Any

#: With a larger matrix, two products with its Kronecker factors are faster.
_LARGEST_MATRIX = 128


def by_matmul(x: Any, block: int) -> Callable[[], Any]:
    """A call that transforms the tensor `x`. Its matrices are made beforehand."""
    if block <= _LARGEST_MATRIX:
        matrix = _matrix(block, x)
        return lambda: (x.view(-1, block) @ matrix).view_as(x)
    columns = 1 << block.bit_length() // 2
    left, right = _matrix(block // columns, x), _matrix(columns, x)
    return lambda: (left @ (x.view(-1, block // columns, columns) @ right)).view_as(x)


def _matrix(size: int, like: Any) -> Any:
    matrix, pair = like.new_ones(1, 1), like.new_tensor([[1, 1], [1, -1]])
    while len(matrix) < size:
        matrix = pair.kron(matrix)
    return matrix * size**-0.5
