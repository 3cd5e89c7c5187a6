"""Random trees of every kind of node, against the naive reference."""

import jax
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from graftax import _native, tree
from tree import reference, strategies
from tree.reference import same

thorough = settings(max_examples=4 * settings().max_examples)


def selected(t, pattern):
    return [(keys, leaf) for keys, leaf in reference.leaves(t) if reference.selects(pattern, keys)]


@thorough
@given(strategies.trees)
def test_leaves_come_in_flatten_order_with_their_keys(t):
    keys, leaves = _native.leaves_with_keys(t)
    assert leaves == jax.tree.leaves(t)
    assert keys == [keys for keys, _ in reference.leaves(t)]


@thorough
@given(strategies.trees, st.lists(strategies.patterns, min_size=8, max_size=8))
def test_patterns_pick_the_same_leaves_everywhere(t, patterns):
    index, ledger = tree.PathIndex(t), _native.Ledger(_native.Outline.of(t)[0])
    for pattern in patterns:
        expected = [("/".join(keys), leaf) for keys, leaf in selected(t, pattern)]
        paths = [path for path, _ in expected]
        assert tree.paths(t, pattern) == paths
        assert [ledger.path(entry) for entry in ledger.select(pattern)] == paths
        for select in tree.select, index.select:
            if len(set(paths)) == len(paths):
                assert list(select(t, pattern).items()) == expected
            else:
                with pytest.raises(ValueError, match="ambiguous"):
                    select(t, pattern)


@thorough
@given(strategies.trees)
def test_every_node_is_at_its_path(t):
    index = tree.PathIndex(t)
    spellings = ["/".join(keys) for keys, _ in reference.nodes(t)]
    for (keys, node), path in zip(reference.nodes(t), spellings, strict=True):
        assert same(tree.at(t, keys), node)
        if spellings.count(path) == 1:
            assert same(index.at(t, path), node)
        else:
            with pytest.raises(ValueError, match="ambiguous"):
                index.at(t, path)


@thorough
@given(strategies.trees, st.data())
def test_replace_changes_those_nodes_and_not_its_input(t, data):
    before = jax.tree.flatten(t)
    places = data.draw(st.sets(st.sampled_from([keys for keys, _ in reference.nodes(t)])))
    outermost = [p for p in places if not any(p[:n] in places for n in range(len(p)))]
    values = {keys: repr(keys) for keys in outermost}
    expected = reference.replaced(t, values)
    assert same(tree.replace(t, values), expected)
    assert same(tree.PathIndex(t).replace(t, values), expected)
    assert jax.tree.flatten(t) == before


@thorough
@given(strategies.trees, st.lists(strategies.patterns, min_size=4, max_size=4))
def test_map_at_and_mask_touch_the_selected_leaves(t, patterns):
    for pattern in patterns:
        if not any(reference.selects(pattern, keys) for keys, _ in reference.nodes(t)):
            with pytest.raises(tree.PathError, match="matches nothing"):
                tree.mask(t, pattern)
            continue
        changed = {keys: str(leaf) for keys, leaf in selected(t, pattern)}
        assert same(tree.map_at(t, pattern, str), reference.replaced(t, changed))
        flags = [keys in changed for keys, _ in reference.leaves(t)]
        assert same(tree.mask(t, pattern), jax.tree.structure(t).unflatten(flags))


@thorough
@given(strategies.trees)
def test_names_are_found_in_every_kind_of_node(t):
    for name in [*strategies.NAMES, "Registered", "value"]:
        found, expected = tree.get_all_with_path(t, name), dict(reference.find(t, name))
        assert len(found) == len(expected)
        assert all(same(value, expected[path]) for path, value in found)


@thorough
@given(strategies.trees, st.data())
def test_set_changes_the_matches_that_no_field_hides(t, data):
    present = [name for name in strategies.NAMES if any(reference.find(t, name))]
    assume(present)
    name = data.draw(st.sampled_from(present))
    found = [path for path, _ in reference.find(t, name)]

    def is_field(path):
        return not path or isinstance(path[-1], tree.NamedTupleKey)

    holders = [path[:-1] for path in found if is_field(path) and name not in ("Pair", "Nothing")]
    shown = [p for p in found if is_field(p) or not any(p[:-1][: len(h)] == h for h in holders)]
    expected = reference.replaced(t, {tuple(map(reference.text, path)): "new" for path in shown})
    assert same(tree.set(t, **{name: "new"}), expected)
    assert same(tree.PathIndex(t).set(t, **{name: "new"}), expected)


@thorough
@given(strategies.trees, st.data())
def test_remove_undoes_insert(t, data):
    kinds = dict, list, strategies.FrozenDict, strategies.nnx.State
    containers = [
        (keys, node)
        for keys, node in reference.nodes(t)
        if type(node) is tuple or (isinstance(node, kinds) and type(node) is not strategies.Opaque)
    ]
    assume(containers)
    keys, node = data.draw(st.sampled_from(containers))
    position = st.integers(0, len(node)) if isinstance(node, list | tuple) else st.just(7)
    path = (*keys, data.draw(position))
    before = jax.tree.flatten(t)
    grown = tree.insert(t, path, -1)
    assert jax.tree.flatten(t) == before
    assert tree.at(grown, path) == -1
    assert [leaf for leaf in jax.tree.leaves(grown) if leaf != -1] == jax.tree.leaves(t)
    assert same(tree.remove(grown, path), t)


@thorough
@given(strategies.trees, strategies.trees, st.data())
def test_a_leaf_owns_the_leaves_at_or_below_its_keys(t, other, data):
    cut = data.draw(st.sampled_from([keys for keys, _ in reference.nodes(t)]))
    for prefix in other, reference.replaced(t, {cut: 0}):
        heads = [keys for keys, _ in reference.leaves(prefix)]
        expected = [
            next(((i, keys[len(h) :]) for i, h in enumerate(heads) if keys[: len(h)] == h), None)
            for keys, _ in reference.leaves(t)
        ]
        assert _native.owners(prefix, t) == expected
