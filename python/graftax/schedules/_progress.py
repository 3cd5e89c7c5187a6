"""How far a step has come through a transition."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from graftax.schedules._steps import Position


class Progress(NamedTuple):
    """Two fractions that sum to 1. Both are kept, so that both ends of a transition are precise."""

    done: Array
    left: Array

    def cosine(self) -> "Progress":
        """Ease in and out: `sin(pi x / 2)^2` is `(1 - cos(pi x)) / 2` without the cancellation."""
        return Progress(*(jnp.sin(jnp.pi / 2 * x) ** 2 for x in self))

    def power(self, exponent: Array) -> "Progress":
        """Raise what is left to a power, with a finite gradient where nothing is left."""
        over = self.left == 0
        left = jnp.where(over & (exponent != 0), 0, jnp.where(over, 1, self.left) ** exponent)
        return Progress(1 - left, left)

    def mix(self, first: ArrayLike, last: Array) -> Array:
        """Interpolate from the nearer end, which makes the two end values exact."""
        span = last - first
        return jnp.where(self.done < 0.5, first + span * self.done, last - span * self.left)


def progress(step: Position, start: Position, end: Position) -> Progress:
    """Progress from `start` to `end`. A transition of no steps is over as soon as it starts."""
    elapsed, remaining, length = (step - start).value, (end - step).value, (end - start).value
    length = jnp.where(length > 0, length, 1)
    done = jnp.where(remaining <= 0, 1, jnp.where(elapsed < 0, 0, elapsed / length))
    left = jnp.where(remaining <= 0, 0, jnp.where(done < 0.5, 1 - done, remaining / length))
    return Progress(done, left)
