"""One float64 problem, for an optimizer and for an oracle that owes nothing to optax."""

import pathlib
import re

import jax
import numpy as np

STEPS = 25
SHAPES = {"bias": (4,), "kernel": (3, 4)}
PAGE = pathlib.Path(__file__).parents[2] / "docs/optimizers.md"


def _drawn(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape) for name, shape in SHAPES.items()}


def start():
    return _drawn(0)


def minibatch(params, step):
    """The loss and the gradient of a bowl whose minimum moves with the step."""
    steep, centre, noise = _drawn(1), _drawn(2), _drawn(3 + step)
    miss = {k: p - centre[k] - noise[k] / 2 for k, p in params.items()}
    grads = {k: np.exp(steep[k] / 2) * miss[k] for k in miss}
    return sum(np.sum(grads[k] * miss[k]) for k in miss) / 2, grads


def path_of(tx, problem=minibatch, steps=STEPS, **extra_args):
    """How far `tx` has moved the parameters after each step."""
    with jax.enable_x64():
        update = jax.jit(lambda *args, value: tx.update(*args, value=value, **extra_args))
        params, path = start(), []
        state = jax.jit(tx.init)(params)
        for step in range(steps):
            value, grads = problem(params, step)
            updates, state = update(grads, state, params, value=value)
            params = {k: p + np.asarray(updates[k]) for k, p in params.items()}
            path.append(moved(params))
    return np.array(path)


def as_tree(x):
    return {"bias": x[:4], "kernel": x[4:].reshape(3, 4)}


def as_vector(tree):
    return np.concatenate([leaf.ravel() for leaf in tree.values()])


def moved(params):
    return as_vector(params) - as_vector(start())


def assert_same_path(got, want, rtol=1e-9):
    """Each step is judged against the distance that the oracle has gone by then."""
    want = np.asarray(want)
    reach = np.maximum.accumulate(np.abs(want).max(1))
    assert 0 < reach[-1] < 100, "the oracle stands still or diverges"
    errors = np.abs(got - want).max(1)
    wrong = np.flatnonzero(~(errors <= rtol * reach + 1e-15))
    assert not wrong.size, (
        f"step {wrong[0]} is {errors[wrong[0]]:.2g} off, of {reach[wrong[0]]:.2g}"
    )


def documented_oracles():
    """Each optimizer's oracle, as the manual names it."""
    table = PAGE.read_text().partition("\n## Oracles")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.+?`) \| (.+?) \|", table, re.MULTILINE)
    return {name: oracle for names, oracle in rows for name in re.findall("`(.+?)`", names)}
