"""Read and edit any pytree by name, path or pattern.

A *name* is one field or dict key, found at any depth: `get(state, "learning_rate")`. A *path* is
the keys from the root, joined by `/` or as a tuple: `at(state, "0/mu/head/kernel")`. A *pattern* is
a path with `*`, `**` and `{a,b}`, or a compiled regular expression: `select(state, "**/bias")`.

Nothing here changes its input. An edit rebuilds only the containers above what it changed.
"""

from graftax.tree._edits import insert, move, remove
from graftax.tree._errors import PathError
from graftax.tree._index import PathIndex
from graftax.tree._lookup import NamedTupleKey, get, get_all_with_path, set
from graftax.tree._masks import labels, mask
from graftax.tree._paths import at, map_at, paths, replace, select

__all__ = [
    "NamedTupleKey",
    "PathError",
    "PathIndex",
    "at",
    "get",
    "get_all_with_path",
    "insert",
    "labels",
    "map_at",
    "mask",
    "move",
    "paths",
    "remove",
    "replace",
    "select",
    "set",
]
