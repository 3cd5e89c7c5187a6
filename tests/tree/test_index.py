"""`PathIndex` on later trees."""

import collections
import gc
import weakref

import jax
import jax.numpy as jnp
import pytest

from graftax import tree
from tree.strategies import Pair, Record


def state(rate=1, **changes):
    return {"opt": Pair(b=[{"rate": rate}], a=collections.OrderedDict(x=2, y=3))} | changes


def test_an_index_reads_and_edits_later_trees():
    index = tree.PathIndex(state())
    assert index.get(state(0.5), "rate") == 0.5
    assert index.get(state(), "absent", "default") == "default"
    assert index.set(state(0.5), rate=7) == state(7)


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        ([1], "the root has the type list, not dict"),
        (state(extra=1), "the root has 2 children, not 1"),
        ({"other": 1}, "'opt' is missing"),
        (state(opt=Record(1, 2)), "'opt' has the type Record, not Pair"),
        (state(opt=Pair([{"rate": 1}, 2], 3)), "'opt/b' has 2 children"),
        (state(rate=[1]), "'opt/b/0/rate' has the type list"),
        (state(opt=Pair([{"rate": 1}], collections.OrderedDict(y=3, x=2))), "'opt/a/x' is missing"),
    ],
)
def test_another_structure_is_refused(other, difference):
    index = tree.PathIndex(state())
    with pytest.raises(ValueError, match=difference):
        index.select(other, "**/{rate,x}")
    with pytest.raises(ValueError, match=difference):
        index.replace(other, {"opt/b/0/rate": 0, "opt/a/x": 0})


def test_an_index_visits_nothing_off_the_way():
    flattened = []

    class Watched:
        pass

    jax.tree_util.register_pytree_node(
        Watched, lambda node: (flattened.append(node) or (), None), lambda *_: Watched()
    )
    t = {"rate": 1, "rest": Watched()}
    index = tree.PathIndex(t)
    flattened.clear()
    assert index.select(index.set(t, rate=2), "**/rate") == {"rate": 2}
    assert flattened == []


def test_an_index_holds_no_array():
    t = state(jnp.ones(3))
    array = weakref.ref(tree.get(t, "rate"))
    index = tree.PathIndex(t)
    index.get(t, "rate")
    del t
    gc.collect()
    assert array() is None
