"""The parameters as surgery sees them: paths and shapes."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graftax._core.state.components import Keys
from graftax._core.types import Params, PyTree
from graftax._native import leaves_with_keys
from graftax.surgery._errors import SurgeryError


class Model:
    """A tree of parameters, of which only the shapes are read."""

    def __init__(self, params: Params) -> None:
        # Under `lookahead`, the slots mirror the fast weights alone.
        self.tree = params.fast if type(params).__name__ == "LookaheadParams" else params
        self.leaves = jax.tree.leaves(self.tree)
        self.shapes: list[tuple[int, ...]] = [shape(leaf) for leaf in self.leaves]

    @functools.cached_property
    def keys(self) -> list[Keys]:
        """The keys of each parameter."""
        return leaves_with_keys(self.tree)[0]

    @functools.cached_property
    def paths(self) -> list[str]:
        """The path of each parameter."""
        return ["/".join(keys) for keys in self.keys]


def shape(leaf: Any) -> tuple[int, ...]:
    """The shape of an array, a number or a `ShapeDtypeStruct`."""
    return tuple(leaf.shape) if hasattr(leaf, "shape") else np.shape(leaf)


def dtype_of(leaf: Any) -> Any:
    """The dtype of the same."""
    return leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)


def is_weak(leaf: Any) -> bool:
    """Whether the same has the weak type of a Python number."""
    return bool(getattr(leaf, "weak_type", not hasattr(leaf, "dtype")))


def nested(keys: Sequence[Keys], leaves: Sequence[Any]) -> PyTree:
    """Nested dicts that have each leaf at its keys."""
    if list(keys) == [()]:
        return leaves[0]
    root: dict[str, Any] = {}
    for path, leaf in zip(keys, leaves, strict=True):
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {}) if type(node) is dict else node
        if type(node) is not dict or path[-1] in node:
            raise SurgeryError(f"Two entries share the path {'/'.join(path)!r}. Rename one.")
        node[path[-1]] = leaf
    return root
