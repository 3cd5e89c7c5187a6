"""Lookups whose cost does not grow with the tree."""

from collections.abc import Mapping
from typing import Any

from graftax._core.types import PyTree
from graftax._native import Structure
from graftax.tree._lookup import Filter, get_in, set_in
from graftax.tree._nodes import Path, Pattern
from graftax.tree._paths import at_in, replace_in, select_in


class PathIndex:
    """A tree's structure, recorded once, for reading and editing any tree that has it.

    Each method acts as the function of that name in `graftax.tree`, but visits only the matches
    and the containers above them. It checks those, and raises `ValueError` if they differ from
    what was recorded. The index holds no array, never changes, and can be shared by threads.

    Args:
        tree: Any pytree of the structure, an abstract one too.

    Examples:
        >>> state = gx.inject_hyperparams(gx.sgd)(learning_rate=0.5).init(jnp.ones(2))
        >>> index = gx.tree.PathIndex(state)
        >>> state = index.set(state, learning_rate=0.25)
        >>> float(index.get(state, "learning_rate"))
        0.25
    """

    def __init__(self, tree: PyTree) -> None:
        self._structure = Structure(tree)
        self._structure.build_index()

    def get(
        self, tree: PyTree, key: Any, default: Any | None = None, filtering: Filter | None = None
    ) -> Any:
        """Return the one value that is called `key`."""
        return get_in(self._structure, tree, key, default, filtering)

    def set(self, tree: PyTree, filtering: Filter | None = None, /, **kwargs: Any) -> PyTree:
        """Return a tree with a new value at every match of each name."""
        return set_in(self._structure, tree, filtering, kwargs)

    def at(self, tree: PyTree, path: Path) -> Any:
        """Return the leaf or subtree at a path."""
        return at_in(self._structure, tree, path)

    def select(self, tree: PyTree, pattern: Pattern) -> dict[str, Any]:
        """Return the leaves that match, by path."""
        return select_in(self._structure, tree, pattern)

    def replace(self, tree: PyTree, values: Mapping[Any, Any]) -> PyTree:
        """Return a tree with new leaves or subtrees at some paths."""
        return replace_in(self._structure, tree, values)
