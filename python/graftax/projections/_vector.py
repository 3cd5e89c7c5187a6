"""A tree's leaves, taken together as one vector."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from graftax._core import numerics
from graftax._core.align import leaf_paths, structure_of
from graftax._core.errors import first_few
from graftax._core.factory.arguments import Rule, check
from graftax._core.types import PyTree
from graftax.tree._operands import is_float0

Radius: TypeAlias = Annotated[
    ArrayLike, Rule("finite and at least 0", lambda x: np.isfinite(x) & (x >= 0))
]


def flatten(tree: PyTree) -> tuple[list[Array], Callable[[Iterable[Array]], PyTree]]:
    """The leaves as arrays, and a function that puts results in their places."""
    leaves = jax.tree.leaves(tree)

    def unflatten(results: Iterable[Array]) -> PyTree:
        # A buffer's gradient must not become a float, which an optimizer would refuse.
        pairs = zip(leaves, results, strict=True)
        return structure_of(tree).unflatten(old if is_float0(old) else new for old, new in pairs)

    return [jnp.asarray(leaf) for leaf in leaves], unflatten


def scalar(projection: str, name: str, value: ArrayLike, rule: Any = None) -> Array:
    """An argument that is one number for the whole tree, held to the annotation `rule`."""
    number = jnp.asarray(value)
    if number.size != 1:
        raise ValueError(
            f"{projection}: {name} must be one number, but has shape {number.shape}. "
            "To project each row by itself, use jax.vmap."
        )
    check(rule, projection, **{name: value})
    return number.reshape(())


def beside(projection: str, tree: PyTree, name: str, other: PyTree) -> list[Any]:
    """What `other` holds at each leaf of `tree`."""
    try:
        return list(structure_of(tree).flatten_up_to(other))
    except (ValueError, TypeError):
        # JAX's message prints whole subtrees.
        odd = sorted(set(leaf_paths(tree)) ^ set(leaf_paths(other)))
        place = f"at {first_few(list(map(repr, odd)))}" if odd else "in its container types"
        raise ValueError(
            f"{projection}: {name} differs from the projected tree {place}. "
            "Give both the same structure."
        ) from None


def place_of(tree: PyTree, index: int) -> str:
    """A leaf's path, for a message."""
    return repr(leaf_paths(tree)[index] or "(the root)")


def length(leaves: Sequence[Array]) -> Array:
    """The L2 norm of wide leaves, also where their squares would overflow or vanish."""
    peaks = (jnp.max(jnp.abs(lax.stop_gradient(x)), initial=0) for x in leaves)
    peak = functools.reduce(jnp.maximum, peaks, jnp.asarray(0.0))
    unit = jnp.where(peak == 0, 1, peak)
    squares = sum(numerics.sum_sq(x / unit.astype(x.dtype)) for x in leaves)
    return unit * numerics.sqrt(jnp.asarray(squares, unit.dtype))
