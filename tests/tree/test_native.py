"""The extension under cycles, depth, garbage collection, threads and unruly hooks."""

import ast
import collections
import gc
import inspect
import pathlib
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from graftax import _native, tree

WALKS = [
    tree.paths,
    tree.PathIndex,
    lambda t: tree.get(t, "x"),
    lambda t: tree.set({"x": 0, "y": t}, x=1),
    _native.leaves_with_keys,
]


@jax.tree_util.register_pytree_node_class
class Hooked:
    """A node that calls `hook("flatten")` and `hook("unflatten")`."""

    def __init__(self, children, hook=len):
        self.children, self.hook = children, hook

    def tree_flatten(self):
        self.hook("flatten")
        return self.children, self.hook

    @classmethod
    def tree_unflatten(cls, hook, children):
        hook("unflatten")
        return cls(list(children), hook)


def nested(depth, wrap):
    t = 0
    for _ in range(depth):
        t = wrap(t)
    return t


def test_the_stub_matches_the_module():
    def check(node, actual):
        declared = {n.name: n for n in node.body if isinstance(n, ast.FunctionDef | ast.ClassDef)}
        assert set(declared) - {"__new__"} == {name for name in vars(actual) if name[0] != "_"}
        for name, child in declared.items():
            if isinstance(child, ast.ClassDef):
                check(child, getattr(actual, name))
                continue
            found = inspect.signature(actual if name == "__new__" else getattr(actual, name))
            parameters = found.parameters.values()
            assert [a.arg for a in child.args.args if a.arg != "cls"] == list(found.parameters)
            defaults = [p.default for p in parameters if p.default is not p.empty]
            assert [ast.literal_eval(default) for default in child.args.defaults] == defaults

    stub = pathlib.Path(_native.__file__).with_name("_native.pyi")
    check(ast.parse(stub.read_text()), _native)


@pytest.mark.parametrize("walk", WALKS)
def test_a_cycle_is_refused(walk):
    looped, hooked = {"a": list(range(100_000))}, Hooked([])
    looped["z"] = [looped]
    hooked.children.append(hooked)
    for t in looped, hooked:
        with pytest.raises(RecursionError, match="contains itself"):
            walk(t)


@pytest.mark.parametrize("wrap", [lambda t: [t], lambda t: {"k": t}, lambda t: Hooked([t])])
def test_500_levels_work_and_501_do_not(wrap):
    deep = nested(500, wrap)
    (path,) = tree.paths(deep)
    assert tree.at(tree.replace(deep, {path: 7}), path) == 7
    assert tree.get(deep, "x") is None
    for walk in WALKS:
        with pytest.raises(RecursionError, match="limit of 500"):
            walk(wrap(deep))


def test_shared_children_cannot_stand_for_an_endless_tree():
    with pytest.raises(ValueError, match="limit of 10000000 nodes"):
        tree.get(nested(4, lambda t: [t] * 10_000), "x")


def test_a_node_may_appear_twice():
    shared = {"x": 1}
    assert tree.replace([shared, shared], {"0/x": 2}) == [{"x": 2}, {"x": 1}]


@pytest.mark.parametrize("stage", ["flatten", "unflatten"])
def test_an_exception_from_a_hook_passes_through_unchanged(stage):
    error = KeyboardInterrupt()

    def hook(now):
        if now == stage:
            raise error

    with pytest.raises(KeyboardInterrupt) as caught:
        tree.set([Hooked([{"x": 1}], hook)], x=2)
    assert caught.value is error


def test_an_exception_from_a_filter_passes_through():
    with pytest.raises(ZeroDivisionError):
        tree.get({"x": 1}, "x", filtering=lambda path, value: 1 / 0)


@pytest.mark.parametrize("call", range(4))
@pytest.mark.parametrize("target", ["dict", "list", "own"])
def test_a_hook_that_empties_a_container_gives_the_result_or_an_error(target, call):
    calls = []

    def hook(stage):
        calls.append(stage)
        if len(calls) == call + 1:
            {"dict": t, "list": t["a"], "own": own}[target].clear()

    own = [{"x": 1}]
    t = {"a": [Hooked(own, hook), {"x": 2}], "b": {"x": 3}}
    try:
        outcome = set(jax.tree.leaves(tree.set(t, x=0)))
    except ValueError as error:
        outcome = "don't change a tree while it is read" in str(error)
    assert outcome in ({0}, True)


def test_keys_that_change_their_dict_do_not_crash_the_walk():
    class Key(int):
        def __str__(self):
            t.clear()
            return str(int(self))

    t = {Key(i): i for i in (2, 0, 1)}
    assert tree.paths(t) == ["0", "1", "2"]


def test_odd_keys_have_paths():
    assert tree.paths({(1, 2): 0}) == ["(1, 2)"]
    assert tree.get([{"\ud800": 1, "x": 2}], "x") == 2
    with pytest.raises(TypeError, match="not supported between"):
        tree.paths({1: 0, "a": 0})


def test_a_class_registered_later_becomes_a_node():
    Late = collections.namedtuple("Late", "a b")
    assert tree.paths(Late(1, 2)) == ["a", "b"]
    jax.tree_util.register_pytree_node(Late, lambda n: ([n.b], Late), lambda _, b: Late(0, *b))
    assert tree.paths(Late(1, 2)) == ["0"]


def test_an_index_in_a_cycle_is_collected():
    class Key:
        pass

    key = Key()
    key.index = tree.PathIndex({key: 1})
    watcher = weakref.ref(key)
    del key
    gc.collect()
    assert watcher() is None


def test_no_reference_leaks():
    leaf, key = object(), "".join(["k", "ey"])
    t = [{key: leaf}, Hooked([leaf]), collections.OrderedDict({key: leaf})]
    before = sys.getrefcount(leaf), sys.getrefcount(key)
    for walk in WALKS:
        walk(t)
    tree.map_at(t, "**", id)
    gc.collect()
    assert (sys.getrefcount(leaf), sys.getrefcount(key)) == before


def test_threads_share_an_index():
    def state(n):
        # Collecting garbage within a hook lets other threads run, and traverses the index.
        return [Hooked([{"x": n}], lambda stage: gc.collect(0))]

    index = tree.PathIndex(state(0))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            found = pool.map(lambda n: index.get(index.set(state(0), x=n), "x"), range(400))
            assert list(found) == list(range(400))
    finally:
        sys.setswitchinterval(interval)
