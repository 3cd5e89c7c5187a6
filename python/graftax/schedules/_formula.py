"""Schedules as data: a kernel and its arguments, evaluated by one jitted function.

The arguments are traced, so schedules of one form share one compilation whatever their numbers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from graftax.schedules._steps import Position, passable, position


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """The schedule `kernel(step, *arguments)`.

    The kernel gets the step as a `Position`, and every other number in JAX's default float dtype.
    """

    kernel: Callable[..., Array] = dataclasses.field(metadata={"static": True})
    arguments: tuple[Any, ...]

    def at(self, step: Position) -> Array:
        """The value, for use inside another kernel."""
        return self.kernel(step, *self.arguments)

    def __call__(self, count: ArrayLike) -> Array:
        value: Array = _evaluate(self, passable(count))
        return value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """The schedule that returns `value` itself, so that an integer stays one."""

    value: Any

    def at(self, step: Position) -> Any:
        """The value, for use inside a kernel."""
        return self.value

    def __call__(self, count: ArrayLike) -> Any:
        return self.value


def formula(kernel: Callable[..., Array], *arguments: Any) -> Formula:
    """Bind a kernel to its arguments."""
    # As floats, so that 0 and 0.0 share a compilation and no value overflows int32.
    return Formula(kernel, tuple(float(a) if isinstance(a, int) else a for a in arguments))


def _is_position(node: Any) -> bool:
    return isinstance(node, Position)


def _canonical(leaf: Any) -> Position | Array:
    if _is_position(leaf):
        return Position(jnp.asarray(leaf.whole, jnp.int32), jnp.asarray(leaf.rest, float))
    return jnp.asarray(leaf, float)


def canonical(tree: Any) -> Any:
    """Give positions and numbers the dtypes that kernels expect."""
    return jax.tree.map(_canonical, tree, is_leaf=_is_position)


@jax.jit
def _evaluate(schedule: Formula, count: Any) -> Any:
    schedule, step = canonical((schedule, position(count)))
    # Weakly typed, like a Python float: a rate must not change the dtype of what it multiplies.
    return jnp.vectorize(lambda value: lax.full_like(0.0, value))(schedule.at(step))
