"""`insert`, `remove` and `move`."""

import collections
import re

import jax
import pytest
from flax import nnx
from flax.core import freeze

from graftax import tree
from tree.reference import same
from tree.strategies import Pair, Record


@pytest.mark.parametrize(
    "kind",
    [dict, freeze, nnx.State, collections.OrderedDict, lambda d: collections.defaultdict(int, d)],
)
def test_edited_mappings_equal_those_built_that_way(kind):
    old = kind({"a": {"w": 1}, "b": {"w": 2}})
    assert same(tree.remove(old, "a"), kind({"b": {"w": 2}}))
    assert same(tree.move(old, "a", "c"), kind({"b": {"w": 2}, "c": {"w": 1}}))
    assert same(tree.insert(old, "c/w", 3), kind({"a": {"w": 1}, "b": {"w": 2}, "c": {"w": 3}}))
    assert same(old, kind({"a": {"w": 1}, "b": {"w": 2}}))


def test_items_of_sequences_shift():
    assert tree.insert((1, 3), "1", 2) == (1, 2, 3)
    assert tree.remove([[1, 2], 3, 4, [5, 6]], "{1,2,*/0}") == [[2], [6]]
    assert tree.move(["a", "b", "c"], 0, 2) == ["b", "c", "a"]


def test_a_new_key_is_of_its_siblings_kind():
    assert tree.insert({0: "a"}, "1", "b") == {0: "a", 1: "b"}
    assert tree.insert({"0": "a"}, (1,), "b") == {"0": "a", "1": "b"}


@pytest.mark.parametrize(
    ("t", "path", "error", "message"),
    [
        ({"a": 1}, "a", ValueError, "something is there"),
        ({"a": 1}, "", ValueError, "something is there"),
        ([1], "3", ValueError, "has 1 items"),
        ([1], "-1", ValueError, "has 1 items"),
        ([1], "x", ValueError, "keys are integers"),
        ({0: 1}, "x", ValueError, "keys are integers"),
        ({"a": 1}, "a/b", TypeError, "the int at 'a'"),
        ({"a": Pair(1, 2)}, "a/c", TypeError, "the Pair at 'a'"),
        ({"m/l_0": {"w": 1}}, "m/l_1/w", ValueError, "tuple of keys"),
    ],
)
def test_a_place_that_cannot_take_a_value_is_refused(t, path, error, message):
    with pytest.raises(error, match=message):
        tree.insert(t, path, 0)


def test_fixed_fields_and_the_root_cannot_be_removed():
    with pytest.raises(TypeError, match="'a' from the Record at '0'"):
        tree.remove([Record(1, 2)], "0/a")
    with pytest.raises(ValueError, match="root"):
        tree.remove({"a": 1}, "**")
    with pytest.raises(tree.PathError, match="nearest paths are 'a'"):
        tree.remove({"a": 1}, "b")


def test_haiku_modules_move_by_tuple():
    params = {"m/l_0": {"w": 1}}
    assert tree.move(params, "m/l_0", ("m/l_1",)) == {"m/l_1": {"w": 1}}
    assert tree.move(params, "m/l_0/w", "m/l_0/v") == {"m/l_0": {"v": 1}}
    with pytest.raises(ValueError, match="tuple of keys"):
        tree.move(params, "m/l_0", "m/l_1")


def test_matches_move_at_once():
    assert tree.move({"a": 1, "b": 2}, "{a,b}", "{b,a}") == {"a": 2, "b": 1}
    layers = {f"l_{i}": i for i in range(12)} | {"blocks": []}
    assert tree.move(layers, re.compile(r"l_(\d+)"), "blocks/*") == {"blocks": list(range(12))}


def test_moves_that_collide_are_refused():
    with pytest.raises(ValueError, match="Two values would be at 'c'"):
        tree.move({"a": 1, "b": 2}, "*", "c")
    with pytest.raises(ValueError, match="something is there"):
        tree.move({"a": 1, "b": 2}, "a", "b")


def test_a_variable_moves_with_its_value():
    moved = tree.move(nnx.State({"a": nnx.Param(1, note="kept")}), "a", "b/c")
    assert moved["b"]["c"].note == "kept"
    assert jax.tree.leaves(moved) == [1]
