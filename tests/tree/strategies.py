"""Random trees of every kind of node, and random patterns, over a few keys that often collide."""

import collections
import dataclasses
import itertools
import re
from typing import Any, NamedTuple

import equinox as eqx
import jax
from flax import nnx
from flax.core import FrozenDict
from hypothesis import strategies as st


class Pair(NamedTuple):
    b: Any
    a: Any


class Nothing(NamedTuple):
    pass


class Registered(NamedTuple):
    """Its registration hides one field."""

    a: Any
    b: Any


jax.tree_util.register_pytree_node(
    Registered, lambda node: ((node.b,), node.a), lambda a, children: Registered(a, *children)
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    ab: Any
    a: Any
    note: str = dataclasses.field(default="static", metadata={"static": True})


class Module(eqx.Module):
    b: Any
    w: Any


class Opaque(dict):
    """Not registered, and so a leaf."""


PLAIN_KEYS = ["a", "b", "ab", "w", "0", "é"]
NAMES = [*PLAIN_KEYS, "Pair", "Nothing", "a/b"]


def _dicts(inner, keys):
    return st.dictionaries(st.sampled_from(keys), inner, max_size=3)


def _builtin(inner, keys=PLAIN_KEYS):
    return st.one_of(
        _dicts(inner, keys),
        st.builds(Pair, inner, inner),
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
    )


def _every_kind(inner):
    keys = [*PLAIN_KEYS, "a/b", "b/w/a"]
    return st.one_of(
        _builtin(inner, keys),
        _dicts(inner, keys),
        _dicts(inner, [0, 2, 10]),
        _dicts(inner, keys).map(collections.OrderedDict),
        _dicts(inner, keys).map(lambda d: collections.defaultdict(list, d)),
        _dicts(inner, keys).map(FrozenDict),
        _dicts(inner, keys).map(nnx.State),
        st.builds(Registered, st.just("static"), inner),
        st.builds(Record, inner, inner),
        st.builds(Module, inner, inner),
    )


def _numbered(tree):
    """Makes every leaf distinct, and keeps the order in which dicts were filled."""
    numbers = itertools.count(100)

    def visit(node):
        if type(node) is dict:
            return {key: visit(child) for key, child in node.items()}
        if jax.tree_util.all_leaves([node]):
            return Opaque(a=next(numbers)) if isinstance(node, Opaque) else next(numbers)
        visits = itertools.count()
        return jax.tree.map(visit, node, is_leaf=lambda _: next(visits) > 0)

    return visit(tree)


def _trees(ends, containers):
    tree = ends
    for _ in range(3):
        tree = containers(st.one_of(ends, tree, tree))
    return tree.map(_numbered)


builtin_trees = _trees(st.sampled_from([0, 0, None, Nothing()]), _builtin)
trees = _trees(st.sampled_from([0, 0, 0, None, Nothing(), Opaque(), nnx.Param(0)]), _every_kind)

_segments = st.sampled_from(
    [*PLAIN_KEYS, "*", "*", "**", "**", "a*", "*b", "*a*", "{a,b}", "{a/b,w}", "{a{,b},*0}", "1"]
)
globs = st.lists(_segments, min_size=1, max_size=4).map("/".join)
patterns = st.one_of(
    globs,
    globs,
    st.lists(st.sampled_from(["a", "b", "a/b", 0]), max_size=2).map(tuple),
    st.sampled_from([r".*/a", r"[ab]+", r"(.*/)?w", r"\d/.*", r"a/b"]).map(re.compile),
)
