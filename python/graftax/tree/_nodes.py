"""From a path or pattern to a structure's nodes, or to an error that suggests another."""

import re
from collections.abc import Hashable
from typing import TypeAlias

from graftax._native import Structure, nearest_paths
from graftax.tree._errors import PathError

Path: TypeAlias = str | int | tuple[Hashable, ...]
Pattern: TypeAlias = Path | re.Pattern[str]

ROOT = 0


def node_at(structure: Structure, path: Path) -> int:
    """The node at `path`, which must exist."""
    node = structure.locate(path)
    if node is None:
        raise PathError(f"The tree has nothing at {path!r}.{_suggestion(structure, path)}")
    return node


def matching_nodes(structure: Structure, pattern: Pattern) -> list[int]:
    """The outermost nodes that match, of which there must be one."""
    nodes = structure.select(pattern)
    if not nodes:
        raise PathError(
            f"The pattern {pattern!r} matches nothing.{_suggestion(structure, pattern)}"
        )
    return nodes


def matching_leaves(structure: Structure, pattern: Pattern) -> list[int]:
    """The leaves at or below those nodes."""
    return structure.leaves(matching_nodes(structure, pattern))


def exact_keys(structure: Structure, node: int) -> tuple[str, ...]:
    """A node's path as a tuple."""
    return tuple(key for _, _, key in structure.steps(node))


def _suggestion(structure: Structure, pattern: Pattern) -> str:
    nearest = nearest_paths(pattern, structure.paths(structure.leaves([ROOT])))
    if not nearest:
        return " It has no leaves."
    text = f" The nearest paths are {', '.join(map(repr, nearest))}."
    if isinstance(pattern, re.Pattern):
        return f"{text} A regular expression must match a whole path, from the root."
    if isinstance(pattern, str) and any(f"/{pattern}/" in f"{path}/" for path in nearest):
        return f"{text} Paths start at the root; the pattern '**/{pattern}' matches at any depth."
    return text
