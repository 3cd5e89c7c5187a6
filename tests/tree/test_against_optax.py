"""Where graftax's lookups and optax's should agree."""

import inspect

import optax
import pytest
from hypothesis import given, settings

from graftax import tree_utils
from tree import strategies

NAMES = ["a", "b", "w", "0", "Pair", "Nothing"]


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", tree_utils.__all__)
def test_signatures_are_optaxs(name):
    assert parameters(getattr(tree_utils, name)) == parameters(getattr(optax.tree_utils, name))


def is_leaf(path, value):
    return isinstance(value, int)


@settings(max_examples=4 * settings().max_examples)
@given(strategies.builtin_trees)
def test_matches_have_optaxs_paths_and_order(t):
    for name in NAMES:
        for filtering in None, is_leaf:
            ours = tree_utils.tree_get_all_with_path(t, name, filtering)
            assert repr(ours) == repr(optax.tree_utils.tree_get_all_with_path(t, name, filtering))


@settings(max_examples=2 * settings().max_examples)
@given(strategies.builtin_trees)
def test_get_and_set_agree_when_nothing_is_hidden(t):
    for name in "w", "0", "Pair":
        found = optax.tree_utils.tree_get_all_with_path(t, name)
        if len(found) > 1:
            with pytest.raises(KeyError, match="Found multiple values"):
                tree_utils.tree_get(t, name)
        else:
            assert tree_utils.tree_get(t, name, "-") == optax.tree_utils.tree_get(t, name, "-")
        if len(found) == 1:
            assert tree_utils.tree_set(t, **{name: 1}) == optax.tree_utils.tree_set(t, **{name: 1})
        if not found:
            with pytest.raises(KeyError, match="Found no values"):
                tree_utils.tree_set(t, **{name: 1})
