"""Copies of one container, of the same type, with more or fewer children."""

import copy
import itertools
from collections.abc import Callable, Collection, Mapping, MutableMapping, MutableSequence
from typing import Any

import jax


def without(node: Any, keys: Collection[str], path: str) -> Any:
    """`node`, which is at `path`, without some children. Later items of a sequence move up."""

    def drop_entries(entries: dict[Any, Any]) -> None:
        for key in [key for key in entries if _text(key) in keys]:
            del entries[key]

    def drop_items(items: MutableSequence[Any]) -> None:
        for index in sorted(map(int, keys), reverse=True):
            del items[index]

    refusal = f"Cannot remove {min(keys)!r} from {_place(node, path)}"
    return _edited(node, drop_entries, drop_items, refusal)


def including(node: Any, children: Mapping[Any, Any], path: str) -> Any:
    """`node`, which is at `path`, with more children. Later items of a sequence move down."""

    def add_entries(entries: dict[Any, Any]) -> None:
        # JAX sorts a dict's keys, so a new one must be of the others' kind.
        kinds = {type(key) for key in entries}
        for key, value in children.items():
            if kinds == {int}:
                key = _number(key, f"Cannot insert {key!r} into {_place(node, path)}")
            entries[_text(key) if kinds == {str} else key] = value

    def add_items(items: MutableSequence[Any]) -> None:
        for index, key in sorted((_number(key, refusal), key) for key in children):
            if not 0 <= index <= len(items):
                raise ValueError(f"{refusal}: it has {len(items)} items, so {index} is no place.")
            items.insert(index, children[key])

    refusal = f"Cannot insert {next(iter(children))!r} into {_place(node, path)}"
    return _edited(node, add_entries, add_items, refusal)


def is_sequence(node: Any) -> bool:
    """Whether children are addressed by positions that can shift."""
    return type(node) is tuple or isinstance(node, MutableSequence)


def _edited(
    node: Any,
    on_entries: Callable[[Any], None],
    on_items: Callable[[MutableSequence[Any]], None],
    refusal: str,
) -> Any:
    if type(node) in (list, tuple):
        items = list(node)
        on_items(items)
        return type(node)(items)
    if jax.tree_util.is_tree_node(type(node)):
        if isinstance(node, MutableMapping | MutableSequence):
            # A shallow copy of a custom class could share its storage with the original.
            clone: Any = (
                copy.copy(node) if type(node) is dict else jax.tree.unflatten(*_level(node))
            )
            (on_items if isinstance(clone, MutableSequence) else on_entries)(clone)
            return clone
        if isinstance(node, Mapping):
            entries = dict(node)
            build: Any = type(node)
            # Static data that the constructor does not restore would be lost.
            if _level(build(entries))[0] == _level(node)[0]:
                on_entries(entries)
                return build(entries)
    raise TypeError(
        f"{refusal}: only mappings, lists and tuples can gain or lose children. Use "
        "gx.tree.replace to put None or another container there."
    )


def _level(node: Any) -> tuple[jax.tree_util.PyTreeDef, list[Any]]:
    """The structure of `node` alone, and its children."""
    visits = itertools.count()
    children, structure = jax.tree.flatten(node, is_leaf=lambda _: next(visits) > 0)
    return structure, children


def _text(key: Any) -> str:
    return str.__str__(key) if isinstance(key, str) else str(key)


def _number(key: Any, refusal: str) -> int:
    text = _text(key)
    if not (text.removeprefix("-").isdecimal() and str(int(text)) == text):
        raise ValueError(f"{refusal}: its keys are integers.")
    return int(text)


def _place(node: Any, path: str) -> str:
    return f"the {type(node).__name__} at {repr(path) if path else 'the root'}"
