"""Non-negative least squares."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from graftax._core.factory.arguments import NonNegative, SizeOrZero, check
from graftax._core.numerics import common_dtype, matmul, norm, wide_dtype


def nnls(
    A: ArrayLike, b: ArrayLike, iters: int, unroll: int | bool = 1, L: ArrayLike | None = None
) -> Array:
    """Minimize `|A x - b|` over `x >= 0`, by accelerated projected gradient descent.

    Args:
        A: A real matrix, `m` by `n`.
        b: A vector of length `m`, or a matrix with one in each column.
        iters: The number of iterations. They run in float32 or wider.
        unroll: As for `jax.lax.scan`.
        L: The inverse of the step size: at least the largest eigenvalue of `A^T A`. By default,
            the lesser of that matrix's Frobenius norm and 1-norm.

    Reference:
        Beck and Teboulle, 2009, "A fast iterative shrinkage-thresholding algorithm for linear
        inverse problems".

    Examples:
        >>> gx.nnls(jnp.eye(2), jnp.array([2.0, -1.0]), iters=10)
        Array([2., 0.], dtype=float32)
    """
    check(SizeOrZero, "nnls", iters=iters)
    check(NonNegative | None, "nnls", L=L)
    A, b = jnp.asarray(A), jnp.asarray(b)
    if A.ndim != 2 or b.ndim not in (1, 2) or len(A) != len(b):
        raise ValueError(
            "nnls: A must have shape (m, n), and b shape (m,) or (m, k), but they have "
            f"{A.shape} and {b.shape}. For a batch of matrices, use jax.vmap."
        )
    dtype = common_dtype([A, b])
    if dtype.kind == "c":
        raise ValueError("nnls: A and b must be real. Stack their real and imaginary parts.")
    A, b = A.astype(wide_dtype(dtype)), b.astype(wide_dtype(dtype))
    gram, target = matmul(A.T, A), matmul(A.T, b)
    if L is None:
        column_sum = _positive(jnp.max(jnp.sum(jnp.abs(gram), 0), initial=0))
        # Scaled first, so that the squares neither overflow nor vanish.
        L = column_sum * jnp.minimum(norm(gram / column_sum), 1)
    curvature = _positive(jnp.asarray(L, gram.dtype))

    def iterate(carry: tuple[Array, Array, Array], _: None) -> tuple[Any, None]:
        x, ahead, t = carry
        new = jnp.maximum(ahead - (matmul(gram, ahead) - target) / curvature, 0)
        later = (1 + jnp.sqrt(1 + 4 * t**2)) / 2
        return (new, new + (t - 1) / later * (new - x), later), None

    zeros = jnp.zeros_like(target)
    first = zeros, zeros, jnp.zeros((), gram.dtype)
    (x, _, _), _ = lax.scan(iterate, first, length=int(iters), unroll=unroll)
    return x.astype(dtype)


def _positive(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)
