"""A step of every optimizer, with its default arguments, on 24M parameters in 100 leaves."""

import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import optax

import graftax
from harness import speedup
from workloads import Stepper, layers

TARGETS = {"lamb": 1.3, "adafactor": 1.3, "lion": 1.5}
# These have no default for an argument, or one that would measure a loss and not the step.
OWN_CALLS = {
    "lbfgs": lambda lib: {"linesearch": None, "memory_size": 2},
    "contrib.schedule_free": lambda lib: {"base_optimizer": lib.sgd(1e-3)},
    "contrib.dpsgd": lambda lib: {"l2_norm_clip": 1.0, "noise_multiplier": 1.0, "key": 0},
}


def squares(params):
    return sum(jnp.sum(p * p) for p in jax.tree.leaves(params))


EXTRA_ARGS = {
    "polyak_sgd": {"value": 1.0},
    "contrib.momo": {"value": 1.0},
    "contrib.momo_adam": {"value": 1.0},
    "contrib.sophia": {"obj_fn": squares},
}


def factory(lib, name):
    return functools.reduce(getattr, name.split("."), lib)


def names():
    shared = (name for name in graftax.contrib.__all__ if hasattr(optax.contrib, name))
    for name in [*graftax.__all__, *(f"contrib.{name}" for name in shared)]:
        found = factory(graftax, name)
        takes = inspect.signature(found).parameters if inspect.isfunction(found) else ()
        if "scale_by" not in name and {"learning_rate", "max_learning_rate"} & set(takes):
            yield name


def stepper(lib, name, params):
    with warnings.catch_warnings(action="ignore"):
        rate = "max_learning_rate" if name == "polyak_sgd" else "learning_rate"
        tx = factory(lib, name)(**{rate: 1e-3}, **OWN_CALLS.get(name, lambda lib: {})(lib))

    def update(grads, state, params):
        if name == "contrib.dpsgd":
            grads = jax.tree.map(lambda g: g[None], grads)
        return tx.update(grads, state, params, **EXTRA_ARGS.get(name, {}))

    return Stepper(lib, lib.GradientTransformation(tx.init, update), params)


def rows():
    params = layers(100, (480, 500))
    for name in names():
        theirs, ours = (stepper(lib, name, params) for lib in (optax, graftax))
        row = speedup(name, optax=theirs, graftax=ours, at_least=TARGETS.get(name, 0.95), rounds=15)
        memory = f"temporaries {theirs.temporaries():.0f}% and {ours.temporaries():.0f}%"
        yield row.noting(memory)
