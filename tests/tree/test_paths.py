"""Paths, patterns and masks."""

import collections
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from graftax import _native, tree

PARAMS = {"embed": 0, "head": {"bias": 1, "kernel": 2}, "layers": [{"kernel": 3}, {"kernel": 4}]}
HAIKU = {"mlp/~/linear_0": {"b": 0, "w": 1}, "mlp/~/linear_1": {"w": 2}}


def test_indices_and_their_spellings_read_alike():
    assert tree.at(PARAMS, ("layers", "1", "kernel")) == tree.at(PARAMS, ("layers", 1))["kernel"]
    assert tree.at({0: "a"}, "0") == tree.at({"0": "a"}, (0,)) == tree.at(["a"], 0) == "a"


def test_key_entries_are_a_path():
    state = collections.namedtuple("State", "mu")(PARAMS)
    found = tree.get_all_with_path(state, "kernel") + jax.tree.leaves_with_path(state)
    assert [tree.at(state, path) for path, _ in found] == [2, 3, 4, 0, 1, 2, 3, 4]


def test_haiku_keys_are_matched_as_they_are_spelled():
    assert tree.at(HAIKU, "mlp/~/linear_0/w") == 1
    assert list(tree.select(HAIKU, "mlp/*/linear_*/w").values()) == [1, 2]
    assert len(tree.paths(HAIKU, "mlp")) == 3
    assert tree.paths(HAIKU, ("mlp",)) == []


def test_an_ambiguous_spelling_names_both_tuples():
    both = {"a": {"b": 1}, "a/b": 2}
    for ask in tree.at, tree.select, lambda t, path: tree.replace(t, {path: 0}):
        with pytest.raises(ValueError, match="ambiguous") as error:
            ask(both, "a/b")
        assert "('a', 'b')" in str(error.value)
        assert "('a/b',)" in str(error.value)
    assert (tree.at(both, ("a", "b")), tree.at(both, ("a/b",))) == (1, 2)


def test_a_tuple_has_no_wildcards():
    assert tree.select({"*": 1, "{a": 2, "b": 3}, ("*",)) == {"*": 1}
    assert tree.at({"*": 1, "{a": 2}, "{a") == 2


def test_a_miss_suggests_the_nearest_paths():
    with pytest.raises(tree.PathError, match="nearest paths are 'head/kernel'"):
        tree.at(PARAMS, "head/kernal")
    with pytest.raises(KeyError, match=re.escape("'**/bias' matches at any depth")):
        tree.mask(PARAMS, "bias")
    with pytest.raises(ValueError, match="whole path"):
        tree.map_at(PARAMS, re.compile("bias"), abs)
    assert (tree.paths(PARAMS, "bias"), tree.select(PARAMS, "bias")) == ([], {})


def test_suggestions_find_the_one_layer_among_many():
    paths = [f"layer_{i}/{name}" for i in range(50_000) for name in ("bias", "kernel")]
    assert _native.nearest_paths("layer_31234/kernal", paths, 1) == ["layer_31234/kernel"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{a,b}" * 40, "1024 combinations"),
        ("{" * 3000 + "}" * 3000, "limit of 16"),
        ("a" * 10_001, "10000 bytes"),
        ("*/" * 4097, "4096 stars"),
        ("head/{a", "without a '}'"),
        ("**bias", "within a segment"),
    ],
    ids=lambda text: text[:16],
)
def test_a_bad_pattern_is_refused(pattern, message):
    with pytest.raises(ValueError, match=message):
        tree.paths(PARAMS, pattern)


def test_many_wildcards_do_not_blow_up():
    deep = {"a" * 200: 0}
    for _ in range(200):
        deep = {"a": deep}
    assert tree.paths(deep, "**/" + "*a" * 50 + "b") == []
    assert tree.paths(deep, "**/a/" * 50 + "b") == []


def test_a_pattern_of_another_type_is_refused():
    with pytest.raises(TypeError, match=r"tuple of keys.*type list"):
        tree.paths(PARAMS, ["head"])


def test_overlapping_replacements_are_refused():
    with pytest.raises(ValueError, match="both 'head' and 'head/bias'"):
        tree.replace(PARAMS, {"head/bias": 0, "embed": 0, "head": 0})
    with pytest.raises(ValueError, match="both 'embed' and 'embed'"):
        tree.replace(PARAMS, {"embed": 0, ("embed",): 1})


def test_an_edit_rebuilds_only_ancestors_and_keeps_the_order_of_dicts():
    old = {"z": [1], "a": {"b": [2], "c": 3}}
    new = tree.replace(old, {"a/c": 4})
    assert list(new) == ["z", "a"]
    assert new["z"] is old["z"]
    assert new["a"]["b"] is old["a"]["b"]


def test_a_variable_keeps_its_metadata_or_is_replaced_whole():
    state = nnx.State({"w": nnx.Param(1, note="kept")})
    assert tree.replace(state, {"w": 2})["w"].note == "kept"
    assert type(tree.replace(state, {"w": nnx.BatchStat(2)})["w"]) is nnx.BatchStat


def test_tracers_and_abstract_arrays_are_leaves():
    def double(t):
        return tree.map_at(t, "a", lambda x: 2 * x)

    params = {"a": jnp.ones(2), "b": jnp.ones(3)}
    assert jax.jit(double)(params)["a"].tolist() == [2, 2]
    abstract = jax.eval_shape(double, params)
    assert tree.select(abstract, "b") == {"b": jax.ShapeDtypeStruct((3,), jnp.float32)}
    assert tree.PathIndex(abstract).get(params, "b") is params["b"]


def test_exclude_takes_leaves_out_of_a_mask():
    def flags(*patterns, **options):
        return jax.tree.leaves(tree.mask(PARAMS, *patterns, **options))

    assert flags("embed", "layers", exclude="layers/0") == [True, False, False, False, True]
    assert flags(exclude=["**/bias", ("embed",)]) == [False, False, True, True, True]
    with pytest.raises(tree.PathError, match="'baias' matches nothing"):
        flags(exclude="baias")


def test_the_first_matching_pattern_gives_the_label():
    rules = {"head": "head", "**/kernel": "matrix"}
    labels = jax.tree.leaves(tree.labels(PARAMS, rules, default="rest"))
    assert labels == ["rest", "head", "head", "matrix", "matrix"]
    with pytest.raises(tree.PathError, match=r"label to 'embed'. Add one, or pass default"):
        tree.labels(PARAMS, rules)
