"""The stored layout of a packed state. Users' checkpoints depend on every rule here."""

import collections
import math
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from graftax._core.align import leaf_paths
from graftax._core.boundary import fast_weights
from graftax._core.components import components
from graftax._core.numerics import is_inexact
from graftax._core.slots import Global, Inner, Slot, declare
from graftax._core.types import OptState, Params, PyTree
from graftax._core.views import cut_out, is_stackable, stacked, views_of
from graftax._native import owners

# In elements. Above this, copying a leaf into a stack costs more than the calls that it saves.
LARGEST_PACKED = 4096


class PackedNode(NamedTuple):
    """The place of an array that is a row of a stack. Rows are in the order of their places.

    Attributes:
        stack: `{name: None}`. As a key, the name is part of the tree's structure and not a leaf,
            in a container that every checkpoint library knows.
    """

    stack: dict[str, None]


@declare(inner_state=Inner(), stacks=Global())
class PackedState(NamedTuple):
    """A state with a `PackedNode` in place of each array that went into one of the `stacks`."""

    inner_state: OptState
    stacks: dict[str, Array]


def small_groups(leaves: Sequence[Any]) -> list[list[int]]:
    """The positions of the small floating leaves that share their shape and dtype."""
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    for i, leaf in enumerate(leaves):
        stackable = is_stackable(leaf) and is_inexact(leaf.dtype)
        if stackable and 0 < math.prod(leaf.shape) <= LARGEST_PACKED:
            groups[leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)].append(i)
    return [group for group in groups.values() if len(group) > 1]


def as_views(tree: PyTree) -> PyTree:
    """`tree`, with its small leaves stacked and viewed."""
    leaves, structure = jax.tree.flatten(tree)
    for group in small_groups(leaves):
        for i, view in zip(group, views_of(stacked([leaves[i] for i in group])), strict=True):
            leaves[i] = view
    return jax.tree.unflatten(structure, leaves)


def pack(state: OptState, params: Params) -> PackedState:
    """Stack, within each declared slot, the arrays that belong to one group of parameters."""
    params = fast_weights(params)
    group_of = {i: group[0] for group in small_groups(jax.tree.leaves(params)) for i in group}
    leaves, structure = jax.tree.flatten(state, is_leaf=_is_packed)
    numbered = jax.tree.unflatten(structure, range(len(leaves)))
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    for found in components(numbered) if group_of else ():
        for field in (name for name, kind in found.fields.items() if isinstance(kind, Slot)):
            slot = getattr(found.state, field)
            for number, owner in zip(jax.tree.leaves(slot), owners(params, slot), strict=True):
                leaf = leaves[number]
                if owner and owner[0] in group_of and is_stackable(leaf):
                    place = found.keys, field, group_of[owner[0]], owner[1]
                    groups[place, leaf.shape, leaf.dtype].append(number)
    paths, stacks = leaf_paths(numbered), {}
    for numbers in (numbers for numbers in groups.values() if len(numbers) > 1):
        name = _name([paths[number] for number in numbers])
        stacks[name] = stacked([leaves[number] for number in numbers])
        for number in numbers:
            leaves[number] = PackedNode({name: None})
    return PackedState(jax.tree.unflatten(structure, leaves), dict(sorted(stacks.items())))


def _name(paths: Sequence[str]) -> str:
    # With the checksum, a checkpoint cannot be loaded into a stack that has other rows.
    checksum = zlib.crc32("\n".join(paths).encode())
    return f"{paths[0].replace('/', '.')}-{checksum:08x}"


def unpack(state: PackedState, rows_of: Callable[[Any], Sequence[Any]] = views_of) -> OptState:
    """The inner state, with the items of `rows_of(stack)` in the places of each stack's rows."""
    leaves, structure, places = _places(state)
    rows = {name: rows_of(stack) for name, stack in state.stacks.items()}
    for name in sorted(rows.keys() | places.keys()):
        have, want = len(rows.get(name, ())), len(places.get(name, ()))
        if have != want:
            raise ValueError(
                f"The packed state has {want} places for the stack {name!r}, which has {have} "
                "rows. Change a packed state with gx.migrate, and not by hand."
            )
        for i, row in zip(places[name], rows[name], strict=True):
            leaves[i] = row
    return structure.unflatten(leaves)


def repack(inner_state: OptState, like: PackedState) -> PackedState:
    """Undo `unpack`, for a later inner state."""
    before, structure, places = _places(like)
    leaves, stacks = structure.flatten_up_to(inner_state), {}
    for name in like.stacks:
        stacks[name] = stacked([leaves[i] for i in places[name]])
        for i in places[name]:
            leaves[i] = before[i]
    return PackedState(cut_out(structure.unflatten(leaves)), stacks)


def _places(state: PackedState) -> tuple[list[Any], Any, dict[str, list[int]]]:
    leaves, structure = jax.tree.flatten(state.inner_state, is_leaf=_is_packed)
    places: dict[str, list[int]] = collections.defaultdict(list)
    for i, leaf in enumerate(leaves):
        if type(leaf) is PackedNode:
            places[next(iter(leaf.stack))].append(i)
    return leaves, structure, places


def _is_packed(node: Any) -> bool:
    # A packed state within this one keeps its own stacks.
    return type(node) in (PackedNode, PackedState)
