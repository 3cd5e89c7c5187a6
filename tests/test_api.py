"""Every public name of optax is in graftax, and takes the same arguments."""

import enum
import inspect
import subprocess
import sys

import optax
import pytest

import graftax as gx
from support.catalog import lookup

NAMESPACES = [
    "assignment",
    "contrib",
    "losses",
    "microbatching",
    "perturbations",
    "projections",
    "schedules",
    "transforms",
    "tree",
    "tree_utils",
]


def public_names():
    for prefix, module in [("", optax), *((f"{n}.", getattr(optax, n)) for n in NAMESPACES)]:
        for name, value in vars(module).items():
            if not name.startswith("_") and not inspect.ismodule(value):
                yield prefix + name


def default(value):
    """A default as it can be compared across libraries: each has its own functions."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, type) or not (callable(value) or hasattr(value, "update")):
        return (
            type(value).__name__
            if type(value).__module__.startswith(("optax", "graftax"))
            else value
        )
    return "function"


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, default(p.default)) for p in found]


@pytest.mark.parametrize("name", sorted(public_names()))
def test_the_name_exists_with_optax_s_arguments(name):
    theirs, ours = lookup(optax, name), lookup(gx, name)
    namespace, _, last = name.rpartition(".")
    assert last in (lookup(gx, namespace) if namespace else gx).__all__
    if hasattr(theirs, "_fields"):
        assert (ours.__name__, ours._fields) == (theirs.__name__, theirs._fields)
    elif isinstance(theirs, enum.EnumType):
        assert {m.name: m.value for m in ours} == {m.name: m.value for m in theirs}
    elif inspect.isclass(theirs):
        assert {n for n in dir(theirs) if not n.startswith("_")} <= set(dir(ours))
    is_alias = getattr(theirs, "_is_protocol", False) or isinstance(theirs, enum.EnumType)
    if not is_alias and getattr(theirs, "__module__", "").startswith(("optax", "functools")):
        want, have = parameters(theirs), parameters(ours)
        added = [p for p in have if p[0] not in {name for name, _, _ in want}]
        assert [p for p in have if p not in added] == want
        for _, kind, value in added:
            assert kind is inspect.Parameter.KEYWORD_ONLY
            assert value is not inspect.Parameter.empty


def test_the_namespaces_are_all_of_optax_s_but_two():
    modules = {n for n, m in vars(optax).items() if inspect.ismodule(m) and not n.startswith("_")}
    assert modules - set(NAMESPACES) == {"experimental", "second_order"}


def test_importing_graftax_imports_no_optional_package():
    code = "import sys, graftax; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    optional = {"optax", "flax", "equinox", "haiku", "hypothesis", "keras", "orbax"}
    optional |= {"tensorflow", "torch"}
    assert not optional & set(loaded.stdout.split())
