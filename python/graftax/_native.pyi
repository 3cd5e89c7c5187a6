"""The Rust extension: tree structure, paths and patterns. It never reads an array."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeAlias, final

_Path: TypeAlias = str | int | tuple[Hashable, ...]
_Pattern: TypeAlias = _Path | re.Pattern[str]
_Keys: TypeAlias = tuple[str, ...]

# What a wildcard stood for. For braces, also the choice taken and the number of choices.
_Capture: TypeAlias = tuple[str, tuple[int, int] | None]
# Native 64-bit integers, for `np.frombuffer`. -1 stands for none.
_Numbers: TypeAlias = bytearray

def leaves_with_keys(tree: Any) -> tuple[list[_Keys], list[Any]]:
    """The keys of each leaf as paths read them, and the leaves, in flatten order."""

def owners(prefix_tree: Any, tree: Any) -> list[tuple[int, _Keys] | None]:
    """For each leaf of `tree`, the leaf of `prefix_tree` at or above it, and the keys between.

    Only keys are compared, whatever the containers' types.
    """

def nearest_paths(pattern: _Pattern, paths: Sequence[str], count: int = 3) -> list[str]:
    """The paths that `pattern` most nearly matches, the nearest first."""

def kinds(leaves: Sequence[Any]) -> tuple[_Numbers, list[Any]]:
    """Sort leaves by class, shape and type. Returns the group of each, and the first of each."""

def blanks(template: _Path) -> int:
    """How many wildcards and pairs of braces a new name has."""

def filled(template: _Path, captures: Sequence[_Capture]) -> _Keys:
    """A new name, with its blanks filled from the first captures, as `Ledger.rename` fills them."""

@final
class Outline:
    """A tree's keys and container types, without its leaves. Nodes are numbered as in `Structure`.

    Leaves are numbered apart, in flatten order.
    """

    @staticmethod
    def of(tree: Any) -> tuple[Outline, list[Any]]:
        """A tree's outline and its leaves."""

    def classes(self) -> list[type]:
        """The types of all containers."""

    def container(self, node: int) -> type | None:
        """A node's type, or None for a leaf."""

    def children(self, node: int) -> list[tuple[str | int, int]]:
        """A node's children, each after its name, or its position in a sequence."""

    def leaves(self, node: int) -> tuple[int, int]:
        """The first leaf at or below a node, and the one after the last."""

    def keys(self, leaf: int) -> _Keys:
        """The keys that lead to a leaf."""

    def owners(self, node: int, params: Outline) -> tuple[_Numbers, _Numbers, list[_Keys]]:
        """As the function `owners`, for the subtree at a node.

        Returns each leaf's owner, the number of the keys between the two, and those keys by number.
        """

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

    def __new__(cls, old_params: Outline) -> Self: ...
    def live(self) -> list[int]:
        """The entries that were not removed, in ascending order."""

    def path(self, entry: int) -> str:
        """Where an entry is now, or was when it was removed."""

    def keys(self, entry: int) -> _Keys:
        """The same place, as keys."""

    def select(self, pattern: _Pattern) -> list[int]:
        """The live entries at or below a match."""

    def captures(self, pattern: _Pattern) -> list[tuple[int, list[_Capture], _Keys]]:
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

    def match(self, new: Outline) -> _Numbers:
        """The entry for each new leaf: the one with its keys, or else with its spelling."""
