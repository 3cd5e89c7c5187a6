"""Arithmetic on step numbers that neither overflows int32 nor rounds above 2**24."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_LAST_INT32 = 2**31 - 1
# Stands for an infinite length, so that the ratio of two lengths is never NaN.
NEVER = 1e30


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Position:
    """A step number, as `whole + rest`.

    Attributes:
        whole: An int32, so that the distance between two late steps is exact.
        rest: A float: the fraction of a step, and whatever int32 cannot hold.
    """

    whole: Any
    rest: Any

    @property
    def value(self) -> Array:
        """The nearest float."""
        return jnp.asarray(self.whole, float) + jnp.asarray(self.rest, float)

    def __sub__(self, other: "Position") -> "Position":
        whole = self.whole - other.whole
        wrapped = (whole < 0) != (self.whole < other.whole)
        far = self.whole.astype(float) - other.whole.astype(float)
        rest = self.rest - other.rest + jnp.where(wrapped, far, 0)
        return Position(jnp.where(wrapped, 0, whole), rest)


def origin() -> Position:
    """Step 0, for use inside a kernel."""
    return Position(jnp.zeros((), jnp.int32), jnp.zeros((), float))


def position(step: Any) -> Position:
    """Split a step number, or an array of them. A concrete scalar stays on the host."""
    if isinstance(step, Position):
        return step
    if not isinstance(step, jax.core.Tracer) and np.ndim(step) == 0:
        step = min(max(plain(step), -NEVER), NEVER)
        whole = min(max(math.floor(step), -_LAST_INT32), _LAST_INT32)
        return Position(whole, float(step - whole))
    step = jnp.asarray(step)
    if jnp.issubdtype(step.dtype, jnp.floating):
        step = step.astype(float)
        limit = 2**31 - 128  # the largest float32 that fits
        part = jnp.floor(jnp.clip(step, -limit, limit))
    elif step.dtype.itemsize < 4 or step.dtype == jnp.int32:
        return Position(step.astype(jnp.int32), 0.0)
    else:
        part = jnp.clip(step, max(jnp.iinfo(step.dtype).min, -_LAST_INT32), _LAST_INT32)
    return Position(part.astype(jnp.int32), (step - part).astype(float))


def passable(count: Any) -> Any:
    """Prepare a count for a jitted function, which would refuse or wrap an integer past int32."""
    too_large = isinstance(count, numbers.Integral) and abs(int(count)) > _LAST_INT32
    return position(count) if too_large else count


def plain(step: Any) -> float:
    """A concrete scalar as a Python number, whose sums neither wrap nor round to float32."""
    return int(step) if isinstance(step, numbers.Integral) else float(step)


def stack(steps: list[float]) -> Position:
    """Concrete steps as one vector."""
    parts = [position(step) for step in steps]
    return Position(np.array([p.whole for p in parts], np.int32), np.array([p.rest for p in parts]))
