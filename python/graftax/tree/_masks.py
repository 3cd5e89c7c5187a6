"""Masks and labels for `masked` and `partition`, from patterns."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from graftax._core.errors import first_few
from graftax._core.types import Params, PyTree
from graftax._native import Structure
from graftax.tree._errors import PathError
from graftax.tree._nodes import ROOT, Pattern, matching_leaves


def mask(
    params: Params, *patterns: Pattern, exclude: str | re.Pattern[str] | Iterable[Pattern] = ()
) -> PyTree:
    """Return a tree of bools that is true at the leaves that match.

    Args:
        params: The tree whose structure the mask takes.
        *patterns: A leaf must match one of these. With none, every leaf matches.
        exclude: A pattern, or several, whose leaves are false all the same.

    Raises:
        PathError: One of the patterns matches nothing.

    Examples:
        >>> gx.tree.mask({"a": {"b": 0, "w": 0}, "c": 0}, "a", exclude="**/b")
        {'a': {'b': False, 'w': True}, 'c': False}
    """
    structure = Structure(params)
    flags = dict.fromkeys(structure.leaves([ROOT]), not patterns)
    excluded = [exclude] if isinstance(exclude, str | re.Pattern) else exclude
    for group, flag in (patterns, True), (excluded, False):
        for pattern in group:
            flags.update(dict.fromkeys(matching_leaves(structure, pattern), flag))
    return structure.put(params, flags)


def labels(params: Params, rules: Mapping[Any, Any], default: Any = None) -> PyTree:
    """Return a tree that has, at each leaf, the label of the first pattern that matches it.

    Args:
        params: The tree whose structure the result takes.
        rules: A dict from patterns to labels.
        default: The label of the other leaves. Without it, there must be none.

    Raises:
        PathError: A pattern matches nothing, or a leaf has no label.

    Examples:
        >>> gx.tree.labels({"embed": 0, "head": [0]}, {"head": "fast"}, default="slow")
        {'embed': 'slow', 'head': ['fast']}
    """
    if not isinstance(rules, Mapping):
        raise TypeError(f"labels takes a dict from patterns to labels, not {type(rules).__name__}.")
    structure = Structure(params)
    found: dict[int, Any] = {}
    for pattern, label in rules.items():
        for leaf in matching_leaves(structure, pattern):
            found.setdefault(leaf, label)
    others = [leaf for leaf in structure.leaves([ROOT]) if leaf not in found]
    if others and default is None:
        shown = first_few([repr(path) for path in structure.paths(others)])
        raise PathError(f"No pattern gives a label to {shown}. Add one, or pass default=.")
    return structure.put(params, found | dict.fromkeys(others, default))
