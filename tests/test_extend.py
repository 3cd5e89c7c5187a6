"""Optimizers written with gx.extend. LaProp is the one in docs/writing.md."""

import pathlib
import pickle
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import graftax as gx
from graftax import extend as ex
from graftax import slots
from support import oracle
from support.compare import assert_close
from support.training import make, run

PAGE = pathlib.Path(__file__).parents[1] / "docs/writing.md"


@pytest.fixture(scope="module")
def laprop():
    scope = {"__name__": "__main__"}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], scope)
    return scope["laprop"]


def test_the_manual_s_laprop_is_the_paper_s(laprop):
    x, m, n, path = oracle.as_vector(oracle.start()), 0, 0, []
    for t in range(1, oracle.STEPS + 1):
        g = oracle.as_vector(oracle.minibatch(oracle.as_tree(x), t - 1)[1])
        n = 0.95 * n + 0.05 * g**2
        m = 0.8 * m + 0.2 * g / (np.sqrt(n / (1 - 0.95**t)) + 1e-3)
        x = x - 0.1 * m / (1 - 0.8**t)
        path.append(oracle.moved(oracle.as_tree(x)))
    oracle.assert_same_path(oracle.path_of(laprop(0.1, 0.8, 0.95, 1e-3)), path)


def test_it_checks_its_arguments_and_prints_as_its_call(laprop):
    assert repr(laprop(0.1, b1=0.5)) == "laprop(learning_rate=0.1, b1=0.5)"
    with pytest.raises(ValueError, match=r"laprop: b2 must be in \[0, 1\)"):
        laprop(0.1, b2=1.0)
    with pytest.raises(TypeError, match="needs a LaPropState"):
        laprop(0.1).update(1.0, gx.adam(0.1).init(1.0))


def test_graft_gives_it_the_moments_that_the_new_model_would_have_gathered(laprop):
    tx, params = laprop(0.1), make({"w": (3,)})

    @jax.jit
    def gathered(grads):
        return tx.update(grads, tx.init(grads))[1]

    def doubled(p):
        return {"w": 2 * p["w"]}

    _, state = gx.graft(tx, gathered(params), params, doubled, same_function=True)
    assert_close(state, gathered({"w": params["w"] / 2}))


@pytest.mark.full
@pytest.mark.parametrize(
    ("wrap", "rtol"),
    [(gx.packed, 1e-6), (lambda tx: gx.store_state(tx, "int8"), 5e-3)],
    ids=["packed", "int8"],
)
def test_it_trains_alike_when_packed_or_stored(laprop, wrap, rtol):
    params = make({"a": (3,), "b": (3,), "large": (64, 64)})
    assert_close(run(wrap(laprop(0.1)), params)[0], run(laprop(0.1), params)[0], rtol)


@slots.declare(step=slots.Count(), mean=slots.Slot())
class MeanState(NamedTuple):
    step: jax.Array
    mean: gx.Updates


AgedMeanState = ex.aged(MeanState)
traces = []


@ex.leafwise("update,mean")
def _mean(g, mean, born, *, ema):
    traces.append(g.shape)
    mean = ema(mean, g)
    return ema.since(born).debias(mean), mean


def unnamed(cls=MeanState, kernel=_mean, decay=0.5):
    return ex.from_kernel(
        kernel,
        cls,
        lambda params: {"mean": ex.average(params, decay)},
        lambda count: {"ema": ex.ema_of(decay, count)},
    )


@ex.recipe
def averaged(decay: ex.Decay = 0.5, track_age: bool = False):
    return unnamed(AgedMeanState if track_age else MeanState, decay=decay)


def test_the_formula_is_traced_once_for_each_shape():
    params, before = [np.ones((7, 1 + i % 2), "f") for i in range(40)], len(traces)
    jax.eval_shape(lambda: averaged().update(params, averaged().init(params)))
    assert sorted(traces[before:]) == [(7, 1), (7, 2)]


def test_new_entries_are_corrected_by_their_own_age_and_all_of_it_pickles():
    tx, old, new = averaged(track_age=True), {"w": np.ones(1, "f")}, {"w": np.ones(2, "f")}
    tx, state = pickle.loads(pickle.dumps((tx, jax.jit(tx.update)(old, tx.init(old))[1])))
    state = gx.migrate(tx, state, old, new, gx.surgery.Resize("w"))
    updates, state = jax.jit(tx.update)(new, state)
    assert (updates["w"].tolist(), int(state.step)) == ([1, 1], 2)


@pytest.mark.parametrize("wrap", [lambda tx: tx, gx.chain], ids=["alone", "chain"])
def test_it_runs_without_a_recipe(wrap):
    tx = wrap(unnamed())
    assert jax.jit(lambda: tx.update(3.0, tx.init(0.0), 0.0, value=1.0)[0])() == 3


@slots.declare(start=slots.Slot(copies_params=True), furthest=slots.Global())
class ReachState(NamedTuple):
    start: gx.Params
    furthest: jax.Array


def test_an_update_of_two_passes_sums_over_the_leaves():
    squares = ex.leafwise("total")(lambda g, p, start: ex.norm(p - start) ** 2)
    scaled = ex.leafwise()(lambda g, *, by: g * by)

    def update(updates, state, params, *, value):
        furthest = ex.sqrt(squares.sum(updates, params, state.start))
        return scaled(updates, by=furthest / value), state._replace(furthest=furthest)

    def start(params):
        return {"start": ex.copy_of(params), "furthest": jnp.zeros(())}

    tx = ex.recipe(lambda: ex.from_update(ReachState, start, update))()
    step = jax.jit(lambda: tx.update([1.0, 2.0], tx.init([0.0, 0.0]), [3.0, 4.0], value=5.0))
    assert jax.tree.map(float, step()) == ([1, 2], ReachState([0, 0], 5))


@slots.declare(mean=slots.Slot(axes=slots.per_leaf))
class OneNumberState(NamedTuple):
    mean: gx.Updates


def formula(g, mean, *, ema):
    return g, ema(mean, g)


@pytest.mark.parametrize(
    ("cls", "kernel", "message"),
    [
        (MeanState, formula, r"under @gx.extend.leafwise"),
        (NamedTuple("Plain", [("mean", object)]), _mean, r"under @gx.slots.declare"),
        (MeanState, ex.leafwise("update, meen")(formula), "returns 'meen', which is no slot"),
        (MeanState, ex.leafwise("mean, update")(formula), "must return the update first"),
        (MeanState, ex.leafwise()(formula), "returns 2 values.*Name each one"),
        (MeanState, ex.leafwise()(lambda g, mean, ema: g), r"takes 'ema'.*after a \*"),
        (MeanState, ex.leafwise()(lambda g, *, ema: g), "does not take MeanState's slot 'mean'"),
        (OneNumberState, _mean, r"state=OneNumberState\), for the shape of 'mean'"),
    ],
)
def test_a_formula_that_does_not_fit_its_state_is_refused(cls, kernel, message):
    def step():
        tx = unnamed(cls, kernel)
        return tx.update(1.0, tx.init(1.0))

    with pytest.raises(TypeError, match=message):
        jax.eval_shape(step)


def test_leafwise_without_parentheses_shows_them():
    with pytest.raises(TypeError, match=r"@leafwise\('update, mu'\)"):
        ex.leafwise(formula)
