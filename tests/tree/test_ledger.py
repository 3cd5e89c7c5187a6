"""The ledger that follows parameters through surgery."""

import re

import pytest
from flax import nnx
from hypothesis import given

from graftax import _native
from tree import strategies

OLD = {"head": 0, "layer_0": {"b": 0, "w": 0}, "layer_1": {"b": 0, "w": 0}}


def ledger_of(tree):
    return _native.Ledger(_native.Outline.of(tree)[0])


def matches(ledger, tree):
    entries = memoryview(ledger.match(_native.Outline.of(tree)[0])).cast("q")
    return [None if entry < 0 else entry for entry in entries]


def live_paths(ledger):
    return [ledger.path(entry) for entry in ledger.live()]


@given(strategies.trees)
def test_moving_everything_into_a_new_parent_keeps_every_leaf(t):
    ledger = ledger_of(t)
    assert matches(ledger, t) == ledger.live()
    ledger.rename((), "model")
    assert matches(ledger, {"model": t}) == ledger.live()


def test_wildcards_carry_over_whatever_the_containers():
    ledger = ledger_of(OLD)
    assert ledger.rename("layer_*", "blocks/*") == [1, 2, 3, 4]
    new = {"blocks": [{"w": nnx.Param(0)}, {"new": 0, "w": 0}], "head": 0}
    assert matches(ledger, new) == [2, None, 4, 0]


def test_edits_apply_in_order():
    ledger = ledger_of(OLD)
    assert ledger.copy("layer_1", "layer_2") == [(3, 5), (4, 6)]
    ledger.remove(ledger.select("**/b"))
    ledger.rename("layer_{0,2}", "layer_{2,0}")
    assert ledger.add(("a/b", "c")) == 7
    assert live_paths(ledger) == ["head", "layer_2/w", "layer_1/w", "layer_0/w", "a/b/c"]
    assert ledger.keys(7) == ("a/b", "c")


def test_captures_give_the_wildcards_and_the_keys_below():
    expected = [(3, [("1", None)], ("b",)), (4, [("1", None)], ("w",))]
    assert ledger_of(OLD).captures("layer_*")[2:] == expected
    assert ledger_of(OLD).captures(re.compile(r"layer_([1-9])")) == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda ledger: ledger.rename("layer_*", "x"), "'layer_0/b' and 'layer_1/b'.*at 'x/b'"),
        (lambda ledger: ledger.rename("layer_1/w", "head"), "'head' and 'layer_1/w'"),
        (lambda ledger: ledger.copy("layer_0", "layer_1"), "'layer_1/b' and 'layer_0/b'"),
        (lambda ledger: ledger.add("head"), "at 'head'"),
        (lambda ledger: ledger.rename("head", "x_*"), "more wildcards"),
        (lambda ledger: ledger.remove([0, 99]), "no entry 99"),
    ],
)
def test_a_refused_edit_changes_nothing(edit, message):
    ledger = ledger_of(OLD)
    with pytest.raises(ValueError, match=message):
        edit(ledger)
    assert live_paths(ledger) == live_paths(ledger_of(OLD))


def test_a_renamed_haiku_module_is_matched_by_spelling():
    ledger = ledger_of({"mlp/~/linear_0": {"w": 0}})
    ledger.rename("mlp", "net")
    assert matches(ledger, {"net/~/linear_0": {"w": 0}}) == [0]
    with pytest.raises(ValueError, match="ambiguous"):
        matches(ledger, {"net/~/linear_0": {"w": 0}, "net/~/linear_0/w": 0})


def test_a_hundred_thousand_leaves_are_renamed():
    ledger = ledger_of({f"layer_{i:05}": {"b": 0, "w": 0} for i in range(50_000)})
    ledger.rename("layer_*", "blocks/*")
    new = {"blocks": {f"{i:05}": {"b": 0, "w": 0} for i in range(50_000)}}
    assert matches(ledger, new) == list(range(100_000))
