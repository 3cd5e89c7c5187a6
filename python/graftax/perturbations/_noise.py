"""Distributions to perturb with."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


class Noise(Protocol):
    """A distribution whose density is smooth and nowhere 0."""

    def sample(self, key: Array, sample_shape: Sequence[int], dtype: DTypeLike, /) -> Array:
        """Draw independent values."""

    def log_prob(self, inputs: Array, /) -> Array:
        """The log-density of each value, up to a constant."""


@dataclasses.dataclass(frozen=True)
class Normal:
    """The standard normal distribution.

    Examples:
        >>> float(gx.perturbations.Normal().log_prob(jnp.array(2.0)))
        -2.0
    """

    def sample(
        self, key: Array, sample_shape: Sequence[int] = (), dtype: DTypeLike = float
    ) -> Array:
        """Draw independent values."""
        return jax.random.normal(key, sample_shape, dtype)

    def log_prob(self, inputs: Array) -> Array:
        """`-x^2 / 2`: the log-density without its constant."""
        return -jnp.square(inputs) / 2


@dataclasses.dataclass(frozen=True)
class Gumbel:
    """The standard Gumbel distribution. Under it, a perturbed argmax is a softmax.

    Examples:
        >>> float(gx.perturbations.Gumbel().log_prob(jnp.array(0.0)))
        -1.0
    """

    def sample(
        self, key: Array, sample_shape: Sequence[int] = (), dtype: DTypeLike = float
    ) -> Array:
        """Draw independent values."""
        return jax.random.gumbel(key, sample_shape, dtype)

    def log_prob(self, inputs: Array) -> Array:
        """`-x - exp(-x)`."""
        return -(inputs + jnp.exp(-inputs))
