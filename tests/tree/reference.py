"""The slow and plain account of paths, patterns and lookup that the Rust code is tested against."""

import itertools
import re

import jax
from flax import nnx
from jax.tree_util import DictKey, GetAttrKey

from graftax.tree import NamedTupleKey


def unwrapped(node):
    return unwrapped(jax.tree.leaves(node, is_leaf=below_root())[0]) if is_variable(node) else node


def is_variable(node):
    return isinstance(node, nnx.Variable)


def below_root():
    visits = itertools.count()
    return lambda _: next(visits) > 0


def children(node):
    """Pairs of a path entry and a child, in flatten order."""
    pairs = jax.tree.leaves_with_path(node, is_leaf=below_root())
    return [(path[0], unwrapped(child)) for path, child in pairs if path]


def text(entry):
    return (
        entry.name
        if isinstance(entry, NamedTupleKey)
        else jax.tree_util.keystr([entry], simple=True)
    )


def nodes(tree, keys=()):
    """Every node, as its keys and its value, in flatten order."""
    tree = unwrapped(tree)
    yield keys, tree
    for entry, child in children(tree):
        yield from nodes(child, (*keys, text(entry)))


def leaves(tree):
    return [(keys, node) for keys, node in nodes(tree) if jax.tree_util.all_leaves([node])]


def expansions(pattern):
    braces = re.search(r"\{([^{}]*)\}", pattern)
    if not braces:
        return [pattern]
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return [e for choice in braces[1].split(",") for e in expansions(before + choice + after)]


def starts_with(globs, segments):
    if not globs:
        return True
    if globs[0] == "**":
        return any(starts_with(globs[1:], segments[i:]) for i in range(len(segments) + 1))
    regex = ".*".join(map(re.escape, globs[0].split("*")))
    return bool(segments and re.fullmatch(regex, segments[0])) and starts_with(
        globs[1:], segments[1:]
    )


def selects(pattern, keys):
    """Whether `pattern` matches the place with these keys, or one above it."""
    segments = [segment for key in keys for segment in key.split("/")]
    if isinstance(pattern, tuple):
        return keys[: len(pattern)] == tuple(map(str, pattern))
    if isinstance(pattern, re.Pattern):
        return any(pattern.fullmatch("/".join(segments[:n])) for n in range(len(segments) + 1))
    return any(starts_with(e.split("/") if e else [], segments) for e in expansions(pattern))


def find(tree, name, path=()):
    """The path and value of everything called `name`, in flatten order."""
    tree = unwrapped(tree)
    is_namedtuple = isinstance(tree, tuple) and hasattr(tree, "_fields")
    has_key = path and isinstance(path[-1], DictKey | GetAttrKey | NamedTupleKey)
    if (has_key and text(path[-1]) == name) or (is_namedtuple and type(tree).__name__ == name):
        yield path, tree
    for entry, child in children(tree):
        if is_namedtuple and isinstance(entry, GetAttrKey):
            entry = NamedTupleKey(type(tree).__name__, entry.name)
        yield from find(child, name, (*path, entry))


def replaced(tree, values, keys=()):
    """`tree` with `values`, a dict by keys, put in."""
    if keys in values and not is_variable(tree):
        return values[keys]
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=below_root())
    if jax.tree_util.treedef_is_leaf(structure):
        return tree
    return structure.unflatten(
        replaced(child, values, keys if is_variable(tree) else (*keys, text(path[0])))
        for path, child in pairs
    )


def same(a, b):
    """Whether two trees have the same structure, types included, and equal leaves."""
    return jax.tree.flatten(a) == jax.tree.flatten(b)
