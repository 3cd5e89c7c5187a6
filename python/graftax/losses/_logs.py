"""Logarithms and powers that stay right where a probability is 0."""

import jax.numpy as jnp
from jax import Array, lax


def weigh(weight: Array, log: Array) -> Array:
    """`weight * log`, where a weight of 0 cancels an infinity."""
    return weight * jnp.where((weight == 0) & jnp.isinf(log), 0, log)


def log_normalizer(logits: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Two terms that add up to `logsumexp(logits)`, or to 0 where all logits are -inf.

    Subtracting one after the other keeps digits that their sum loses when logits are large.
    """
    top = jnp.max(lax.stop_gradient(logits), axes, keepdims=True, initial=-jnp.inf)
    empty = jnp.isneginf(top)
    top = jnp.where(empty, 0, top)
    total = jnp.sum(jnp.exp(logits - top), axes, keepdims=True)
    return top, jnp.log(jnp.where(empty, 1, total))


def log_softmax(logits: Array, axes: tuple[int, ...] = (-1,)) -> Array:
    """Log-probabilities, all -inf where all logits are."""
    top, rest = log_normalizer(logits, axes)
    return logits - top - rest


def power(base: Array, exponent: Array) -> Array:
    """`base**exponent` for a base of at least 0, with slope 0 at 0 in place of infinity."""
    zero = base == 0
    at_zero = (exponent == 0).astype(base.dtype)
    return jnp.where(zero, at_zero, jnp.where(zero, 1, base) ** exponent)
