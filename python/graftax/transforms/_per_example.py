"""Clip each example's gradient before the sum over a batch, as differential privacy needs."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from graftax._core.align import Columns
from graftax._core.factory.arguments import NonNegative, check
from graftax._core.numerics import abs_sq, is_inert, is_inexact, shrink_factor, sqrt, widen
from graftax._core.types import PyTree


def _batch(name: str, grads: PyTree) -> tuple[Columns, dict[int, Array]]:
    """The leaves, and by position those that are gradients. All have one length."""
    given = Columns("grads", grads)
    active = {i: g for i, g in enumerate(given.leaves) if not (g is None or is_inert(g))}
    first = next(iter(active), 0)
    for i, g in active.items():
        if not np.ndim(g) or len(g) != len(active[first]):
            found = (
                f"{given.paths()[k]!r} has shape {np.shape(active[k])}" for k in sorted({first, i})
            )
            raise ValueError(
                f"{name}: every leaf needs the same examples on its first axis, but "
                f"{' and '.join(found)}. Get per-example gradients from jax.vmap(jax.grad(loss))."
            )
    return given, active


@jax.jit
def _squares(g: Array) -> Array:
    return jnp.sum(abs_sq(widen(g)).real, tuple(range(1, g.ndim)))


@functools.partial(jax.jit, static_argnames="private")
def _weighted_sum(g: Array, weights: Array, private: bool) -> Array:
    wide = widen(g)
    weights = jnp.expand_dims(weights.astype(wide.dtype), tuple(range(1, g.ndim)))
    if private:
        return jnp.sum(jnp.where(weights.real > 0, wide * weights, 0), 0)
    return jnp.sum(wide * weights, 0).astype(g.dtype if is_inexact(g.dtype) else wide.dtype)


def _sums(given: Columns, factors: dict[int, Array], private: bool = False) -> PyTree:
    sums = [
        None if g is None else np.zeros(g.shape[1:], g.dtype) if is_inert(g) else g
        for g in given.leaves
    ]
    for i, factor in factors.items():
        sums[i] = _weighted_sum(given.leaves[i], factor, private)
    return given.tree(sums)


def per_example_global_norm_clip(grads: PyTree, l2_norm_clip: ArrayLike) -> tuple[PyTree, Array]:
    """Shrink each example's gradient to a global norm of at most `l2_norm_clip`, and sum them.

    Args:
        grads: Gradients with the examples on the first axis of every leaf.
        l2_norm_clip: The largest norm of one example, over all leaves.

    Returns:
        The sum over the examples, and how many of them were clipped.

    Reference:
        Abadi et al., 2016, "Deep learning with differential privacy".

    Examples:
        >>> total, clipped = gx.per_example_global_norm_clip(jnp.array([[4.0], [0.5]]), 1.0)
        >>> total.tolist(), int(clipped)
        ([1.5], 1)
    """
    check(NonNegative, "per_example_global_norm_clip", l2_norm_clip=l2_norm_clip)
    return clipped_sum("per_example_global_norm_clip", grads, l2_norm_clip, private=False)


def clipped_sum(name: str, grads: PyTree, limit: ArrayLike, private: bool) -> tuple[PyTree, Array]:
    """That function. A `private` sum is not rounded, and omits examples that are not finite."""
    given, active = _batch(name, grads)
    with jax.numpy_dtype_promotion("standard"):
        squares = sum(map(_squares, active.values()), jnp.zeros((), jnp.float32))
    factor = shrink_factor(sqrt(squares), limit)
    weights = jnp.where(jnp.isfinite(squares), factor, 0) if private else factor
    return _sums(given, dict.fromkeys(active, weights), private), jnp.sum(factor < 1)


def per_example_layer_norm_clip(
    grads: PyTree, global_l2_norm_clip: ArrayLike, uniform: bool = True
) -> tuple[PyTree, PyTree]:
    """Like `per_example_global_norm_clip`, but each leaf is clipped alone, to a share of the norm.

    Args:
        grads: Gradients with the examples on the first axis of every leaf.
        global_l2_norm_clip: The root of the sum of the leaves' squared limits.
        uniform: All leaves get the same limit. If False, its square goes by the leaf's size.

    Returns:
        The sum over the examples, and for each leaf how many of them were clipped.

    Reference:
        McMahan et al., 2018, "Learning differentially private recurrent language models".

    Examples:
        >>> grads = [jnp.array([4.0, 0.5])] * 4
        >>> totals, clipped = gx.per_example_layer_norm_clip(grads, 2.0)
        >>> float(totals[0]), int(clipped[0])
        (1.5, 1)
    """
    check(NonNegative, "per_example_layer_norm_clip", global_l2_norm_clip=global_l2_norm_clip)
    given, active = _batch("per_example_layer_norm_clip", grads)
    shares = {i: 1 if uniform else math.prod(g.shape[1:]) for i, g in active.items()}
    whole, limit = max(sum(shares.values()), 1), widen(global_l2_norm_clip)
    factors = {
        i: shrink_factor(sqrt(_squares(g)), limit * math.sqrt(shares[i] / whole))
        for i, g in active.items()
    }
    counts = [
        None if g is None else jnp.sum(factors.get(i, 1) < 1) for i, g in enumerate(given.leaves)
    ]
    return _sums(given, factors), given.tree(counts)
