"""What Shampoo and SOAP share: for each axis of a tensor, the gradient's covariance along it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from graftax._core.kernel.batches import Row
from graftax._core.kernel.stacks import Wanted, map_stacked
from graftax._core.numerics import EXACT, wide_dtype
from graftax._core.state.fill import full, slot_dtype
from graftax._core.state.per_axis import UNUSED_SQUARE, square_per_axis, vectors
from graftax._core.state.slots import Shape, Slot
from graftax._core.types import Params, PyTree

STATISTICS = Slot(axes=square_per_axis, degree=2, summary="sum")
FACTORS = Slot(axes=square_per_axis, learned=False, derived=True)


def squares(params: Params, largest: int) -> PyTree:
    """Zeros, in float32 or wider: a square for each axis up to that size, else one unused zero."""

    def fill(params: Params, shape: Callable[[Shape], Shape]) -> PyTree:
        def square(own: Shape) -> Shape:
            return shape(own) * 2 if 0 < sum(shape(own)) <= largest else UNUSED_SQUARE

        return jax.tree.map(lambda p: full(p, 0, wide_dtype(slot_dtype(p)), square), params)

    return vectors(params, fill)


def used(factors: Sequence[Array]) -> list[int]:
    """The axes of one leaf that are preconditioned."""
    return [axis for axis, factor in enumerate(factors) if factor.shape != UNUSED_SQUARE]


def gathered(statistics: Sequence[Array], g: Array, decay: Array, weight: Array) -> Any:
    """`decay * L + weight * G G*` for each axis, where `G` has that axis as its rows."""
    new = list(statistics)
    for axis in used(statistics):
        others = [other for other in range(g.ndim) if other != axis]
        gram = jnp.tensordot(g, g.conj(), (others, others), precision=EXACT)
        new[axis] = decay * statistics[axis] + weight * gram
    return tuple(new)


def times(matrices: Mapping[int, Array], x: Array) -> Array:
    """`x`, multiplied by one matrix along each of some axes."""
    for axis, matrix in matrices.items():
        x = jnp.moveaxis(jnp.tensordot(x, matrix, ([axis], [1]), precision=EXACT), -1, axis)
    return x


def normalized(statistic: Array) -> tuple[Array, Array]:
    """A statistic over its largest entry, so that no eigenvalue overflows, and that entry."""
    size = jnp.max(jnp.diagonal(statistic).real)
    # In two steps, as XLA multiplies by a reciprocal, and that of a large number is flushed to 0.
    root = jnp.sqrt(jnp.where(size == 0, 1, size))
    return lax.optimization_barrier(statistic / root) / root, size


@jax.jit
def is_awaited(factor: Array, statistic: Array) -> Array:
    """Whether a factor is still zeros, as `init` and `migrate` leave it, but could be computed."""
    # No row of a computed factor is zero, as it is invertible.
    return ~jnp.any(factor[0]) & jnp.any(jnp.diagonal(statistic))


def factorized(
    formula: Callable[..., PyTree], wanted: Wanted, shared: PyTree, rows: Mapping[int, Row]
) -> Any:
    """`formula(None, shared, *row)` for each wanted row, in one loop for each size.

    To `grad`, the results are constants, as equal eigenvalues leave a factorization no derivative.
    """
    shared, rows = lax.stop_gradient((shared, rows))
    return map_stacked(formula, shared, rows, dict.fromkeys(rows), wanted)


def any_of(flags: Sequence[Array], first: Any = False) -> Array:
    """Whether any of some scalars is true."""
    return jnp.any(jnp.stack([jnp.asarray(first), *flags]))
