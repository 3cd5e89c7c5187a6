"""The factories that the contract is tested on. Each tests/contract/cases_*.py adds rows."""

import dataclasses
import functools
import importlib
import inspect
import pathlib
from collections.abc import Callable

import jax
import numpy as np

import graftax as gx
from graftax.testing._subject import Subject, gradients


@dataclasses.dataclass(frozen=True)
class Call:
    """An argument that each library makes for itself, as in `Call("sgd", 0.1)`."""

    name: str
    args: tuple
    kwargs: dict

    def has_foreign_function(self):
        return any(
            x.has_foreign_function()
            if isinstance(x, Call)
            else inspect.isfunction(x) and not x.__module__.startswith("graftax")
            for x in jax.tree.leaves((self.args, self.kwargs))
        )


def call(name, *args, **kwargs):
    return Call(name, args, kwargs)


def resolve(lib, value):
    if isinstance(value, Call):
        return lookup(lib, value.name)(*resolve(lib, value.args), **resolve(lib, value.kwargs))
    if type(value) in (tuple, list):
        return type(value)(resolve(lib, item) for item in value)
    if type(value) is dict:
        return {key: resolve(lib, item) for key, item in value.items()}
    return value


def lookup(lib, name):
    return functools.reduce(getattr, name.split("."), lib)


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of a factory.

    Attributes:
        call: The call. Functions among its arguments must be picklable.
        variant: Tells it from other calls of the same factory.
        feed: See `Subject`.
        prepare: Like `Subject`'s, but gets the library first.
        bad: Arguments that must each be refused, beyond those that the annotations rule out.
        own: The call has no counterpart in optax, so other tests pin its numbers.
        exempt: Tests or clauses that cannot hold by their nature, by name, each with the reason.
    """

    call: Call
    variant: str = ""
    feed: Callable = gradients
    prepare: Callable = lambda lib, tree: tree
    bad: dict = dataclasses.field(default_factory=dict)
    own: bool = False
    exempt: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        return f"{self.call.name}-{self.variant}" if self.variant else self.call.name

    def subject(self, lib=gx, wrap=lambda factory: factory):
        factory = wrap(lookup(lib, self.call.name))
        tx = factory(*resolve(lib, self.call.args), **resolve(lib, self.call.kwargs))
        return Subject(tx, self.feed, functools.partial(self.prepare, lib))


@functools.cache
def cases():
    files = sorted((pathlib.Path(__file__).parents[1] / "contract").glob("cases_*.py"))
    return [case for f in files for case in importlib.import_module(f"contract.{f.stem}").CASES]


def matrices(params):
    """A mask that fits any tree."""
    return jax.tree.map(lambda x: np.ndim(x) > 1, params)


def by_rank(params):
    """Labels that fit any tree."""
    return jax.tree.map(lambda x: "matrix" if np.ndim(x) > 1 else "other", params)


# One schedule for both libraries: with x64 on, optax still computes its own in float32.
SCHEDULE = gx.linear_schedule(0.1, 0.01, 10)

# The exemptions of a call for which optax departs from the paper. Its layout is still optax's.
CORRECTED = dict.fromkeys(
    [
        "test_float32_numbers_are_optax_s",
        "test_float64_numbers_are_optax_s",
        "test_optax_s_state_trains_on_with_the_same_numbers",
    ],
    "tests/optimizers/test_corrections.py pins the right numbers",
)
