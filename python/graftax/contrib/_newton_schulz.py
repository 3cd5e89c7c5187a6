"""Push a matrix's singular values towards 1, with matrix products alone."""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array, lax

from graftax._core.numerics import abs_sq, divide, resolved, sqrt

_MATRIX = (-2, -1)
# Up to this many iterations are written out, which saves a copy of the matrix in each.
_UNROLLED = 8
_LEAST_GRAM = 1e-8


def _is_tall(x: Array) -> bool:
    return x.shape[-2] > x.shape[-1]


def _gram(x: Array) -> Array:
    """The smaller of `x^H x` and `x x^H`."""
    if _is_tall(x):
        return jnp.einsum("...ki,...kj->...ij", x.conj(), x)
    return jnp.einsum("...ik,...jk->...ij", x, x.conj())


def _frobenius_norm(x: Array) -> Array:
    return sqrt(jnp.sum(abs_sq(x).real, _MATRIX, keepdims=True))


def _frobenius(x: Array, eps: Array) -> Array:
    return _frobenius_norm(x) + resolved(eps, x.shape[-2] * x.shape[-1])


def _spectral(x: Array, eps: Array) -> Array:
    largest: Array = jnp.linalg.norm(x, 2, _MATRIX, keepdims=True)
    return largest + eps


def _root_of_gram(size: Callable[[Array], Array], x: Array) -> Array:
    """`sqrt(max(size(gram), _LEAST_GRAM))`, without the overflow of fourth powers."""
    unit = lax.stop_gradient(jnp.max(jnp.abs(x), _MATRIX, keepdims=True, initial=1))
    return unit * sqrt(jnp.maximum(size(_gram(x / unit)), _LEAST_GRAM / unit / unit))


def _aol(x: Array, eps: Array) -> Array:
    axis = -2 if _is_tall(x) else -1
    return _root_of_gram(lambda gram: jnp.sum(jnp.abs(gram), axis, keepdims=True), x)


def _schatten(x: Array, eps: Array) -> Array:
    return _root_of_gram(_frobenius_norm, x)


# Each gives a divisor that brings the singular values to 1 or less.
PRECONDITIONERS: Mapping[str, Callable[[Array, Array], Array]] = {
    "frobenius": _frobenius,
    "spectral": _spectral,
    "aol": _aol,
    "schatten": _schatten,
}


def orthogonalize(x: Array, abc: Array, steps: int, eps: Array, preconditioning: str) -> Array:
    """Map each singular value `s` to `a*s + b*s**3 + c*s**5`, again and again.

    Args:
        x: Matrices, on the last two axes.
        abc: One `(a, b, c)` for all `steps`, or a row for each iteration.
        steps: The number of iterations, unless `abc` has rows.
        eps: Added to the first divisor, if that is the "frobenius" or the "spectral" norm.
        preconditioning: Names that divisor.
    """
    x = divide(x, PRECONDITIONERS[preconditioning](x, eps).astype(x.dtype))
    abc = abc.astype(x.dtype)

    def iterate(x: Array, row: Array | None) -> tuple[Array, None]:
        a, b, c = abc if row is None else row
        gram = _gram(x)
        rows, columns = (lax.broadcasted_iota(jnp.int32, gram.shape, x.ndim - k) for k in (2, 1))
        # The sum is taken on the small side, so `x` itself only passes through products.
        factor = jnp.where(rows == columns, a, 0) + b * gram + c * (gram @ gram)
        return x @ factor if _is_tall(x) else factor @ x, None

    table, length = (abc, len(abc)) if abc.ndim == 2 else (None, steps)
    return lax.scan(iterate, x, table, length, unroll=length <= _UNROLLED)[0]
