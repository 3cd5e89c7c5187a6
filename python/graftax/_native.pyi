"""The Rust extension: tree structure, paths and patterns. It never reads an array."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeAlias, final

_Path: TypeAlias = str | int | tuple[Hashable, ...]
_Pattern: TypeAlias = _Path | re.Pattern[str]
_Keys: TypeAlias = tuple[str, ...]

def leaves_with_keys(tree: Any) -> tuple[list[_Keys], list[Any]]:
    """The keys of each leaf as paths read them, and the leaves, in flatten order."""

def owners(prefix_tree: Any, tree: Any) -> list[tuple[int, _Keys] | None]:
    """For each leaf of `tree`, the leaf of `prefix_tree` at or above it, and the keys between.

    Only keys are compared, whatever the containers' types.
    """

def nearest_paths(pattern: _Pattern, paths: Sequence[str], count: int = 3) -> list[str]:
    """The paths that `pattern` most nearly matches, the nearest first."""

@final
class Structure:
    """A tree's keys and container types. Nodes are numbered in flatten order, from the root, 0.

    An NNX variable and its value are one node. With `only`, just the nodes that `find` gives
    for those keys are recorded, with their ancestors.
    """

    def __new__(cls, tree: Any, only: Sequence[Any] | None = None) -> Self: ...
    def build_index(self) -> None:
        """Pay now for the key index, which also makes `select` skip what cannot match."""

    def find(self, key: Any) -> list[int]:
        """The fields, dict entries and namedtuples that are called `key`, in optax's order."""

    def names(self) -> set[str]:
        """Every key that `find` knows."""

    def locate(self, path: _Path) -> int | None:
        """The node at a path. Raises ValueError if two are spelled so."""

    def deepest(self, path: _Path) -> tuple[int, _Keys]:
        """The last node on the way to a path, and the keys that remain."""

    def select(self, pattern: _Pattern) -> list[int]:
        """The outermost nodes that match."""

    def renamed(self, old: _Pattern, new: _Path) -> list[tuple[int, str]]:
        """The outermost nodes that match `old`, each with `new` filled in from its match."""

    def leaves(self, nodes: Sequence[int]) -> list[int]:
        """The leaves at or below each node."""

    def outermost(self, nodes: Sequence[int]) -> list[int]:
        """The nodes in order, without those that repeat or lie below another."""

    def paths(self, nodes: Sequence[int]) -> list[str]:
        """The path of each node."""

    def steps(self, node: int) -> list[tuple[int, type, str]]:
        """From the root down to a node: each container, its type and the key taken out of it."""

    def key_paths(
        self, nodes: Sequence[int], field: Callable[[str, str], Any]
    ) -> list[tuple[Any, ...]]:
        """Paths of JAX's key entries. `field(class name, field name)` makes a namedtuple's."""

    def fetch(self, tree: Any, nodes: Sequence[int], wrapped: bool = False) -> list[Any]:
        """What `tree` holds at each node; with `wrapped`, still in its NNX variable."""

    def put(self, tree: Any, values: dict[int, Any]) -> Any:
        """A tree with new values at some nodes. Of two that are nested, the outer wins."""

    def rework(self, tree: Any, functions: dict[int, Callable[[Any], Any]]) -> Any:
        """A tree in which some nodes went through a function, the inner ones first."""

@final
class Ledger:
    """Where each old parameter goes, under edits that apply in order.

    Entries 0 to n - 1 are the old leaves in flatten order. A pattern that matches nothing gives
    an empty list. An edit that raises ValueError has changed nothing.
    """

    def __new__(cls, old_params: Any) -> Self: ...
    def live(self) -> list[int]:
        """The entries that were not removed, in ascending order."""

    def path(self, entry: int) -> str:
        """Where an entry is now, or was when it was removed."""

    def keys(self, entry: int) -> _Keys:
        """The same place, as keys."""

    def select(self, pattern: _Pattern) -> list[int]:
        """The live entries at or below a match."""

    def captures(self, pattern: _Pattern) -> list[tuple[int, list[str], _Keys]]:
        """Those entries, with what each wildcard or brace stood for and the keys below."""

    def add(self, path: _Path) -> int:
        """Make an entry at a free path."""

    def remove(self, entries: Sequence[int]) -> None:
        """Take entries out, which frees their paths."""

    def rename(self, old: _Pattern, new: _Path) -> list[int]:
        """Move all matches at once, and return them.

        In order, a wildcard of `new` takes the text that one of `old` (or a pair of braces, or a
        regular expression's group) matched, and braces take the choice at the same position.
        """

    def copy(self, old: _Pattern, new: _Path) -> list[tuple[int, int]]:
        """Make an entry where `rename` would move each match. Returns (source, new) pairs."""

    def match(self, new_params: Any) -> list[int | None]:
        """The entry for each new leaf: the one with its keys, or else with its spelling."""
