"""The ranked list, against its formulas in float64 NumPy."""

import csv
import dataclasses
import importlib.resources

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import graftax as gx
from graftax import opt_list
from support.compare import assert_close
from support.training import make, run

TOTAL, STEPS = 40, 50
START = np.array([1.5, -0.25, 0.0])
GRADS = np.random.default_rng(0).normal(size=(STEPS, 3)) * [1, 1e-3, 30]
TEXT = importlib.resources.files(opt_list).joinpath("nadamw_list.csv").read_text()
ROWS = list(csv.DictReader(TEXT.splitlines()))


def rate(c, s, total, long_warmup):
    s, hold = min(s, total), c.constant_fraction * total
    pick = max if long_warmup and c.warmup_fraction else min
    warm, low = pick(c.warmup_fraction, c.constant_fraction) * total, c.min_learning_rate_mult
    if s < warm:
        return c.learning_rate * s / warm
    cosine = np.cos(np.pi * max(s - hold, 0) / (total - hold))
    return c.learning_rate * (low + (1 - low) * (1 + cosine) / 2)


def reference(c, long_warmup=False):
    p, m, v, steps = START, 0, 0, []
    for s, gradient in enumerate(GRADS):
        g = gradient - c.l2_weight_decay * p
        m, v = c.beta1 * m + (1 - c.beta1) * g, c.beta2 * v + (1 - c.beta2) * g**2
        n = c.beta1 * m + (1 - c.beta1) * g if c.use_nesterov else m
        correction = np.sqrt(1 - c.beta2 ** (s + 1)) / (1 - c.beta1 ** (s + 1))
        direction = n / (np.sqrt(v) + c.epsilon) + c.adamw_weight_decay * p
        steps.append(-rate(c, s, TOTAL, long_warmup) * correction * direction)
        p = p + steps[-1]
    return np.array(steps)


def steps_of(tx):
    def step(carry, g):
        updates, state = tx.update(g, carry[1], carry[0])
        return (gx.apply_updates(carry[0], updates), state), updates

    p = jnp.asarray(START)
    return jax.lax.scan(step, (p, tx.init(p)), jnp.asarray(GRADS))[1]


def arguments(c):
    return {name: value for name, value in dataclasses.asdict(c).items() if name != "idx"}


def test_each_setting_is_its_row_of_the_table():
    assert len(ROWS) == 1000
    for idx, row in enumerate(ROWS):
        got = dataclasses.asdict(opt_list.config(idx))
        assert list(got) == list(row)
        assert got.pop("use_nesterov") is (row["use_nesterov"] == "true")
        assert got == {name: float(row[name]) for name in got} | {"idx": idx}
    assert opt_list.config(np.int64(0)).learning_rate == 0.0011948335721160095
    with pytest.raises(dataclasses.FrozenInstanceError):
        opt_list.config(0).beta1 = 0.5


@pytest.mark.sample("False-*-True")
@pytest.mark.parametrize("long_warmup", [False, True])
@pytest.mark.parametrize(("x64", "rtol"), [(False, 1e-4), (True, 1e-9)])
def test_all_settings_follow_the_formulas_in_one_run(long_warmup, x64, rtol):
    def train(idx):
        return steps_of(opt_list.optimizer_for_idx(idx, TOTAL, long_warmup=long_warmup))

    with jax.enable_x64(x64):
        got = np.asarray(jax.jit(jax.vmap(train))(jnp.arange(1000)))
    want = np.array([reference(opt_list.config(idx), long_warmup) for idx in range(1000)])
    error = np.abs(got - want).max(1) / np.abs(want).max(1)
    assert error.max() < rtol, np.argwhere(error >= rtol)


@pytest.mark.full
def test_a_known_index_builds_the_family_with_its_setting():
    for idx in range(1000):
        want = opt_list.nadamw_cosine(training_steps=TOTAL, **arguments(opt_list.config(idx)))
        assert opt_list.optimizer_for_idx(idx, TOTAL).update.recipe.built_as == want.update.recipe


@pytest.mark.sample("0")
@pytest.mark.parametrize("idx", [0, 1, 2, 7, max(range(1000), key=lambda i: ROWS[i]["beta2"])])
def test_a_known_index_follows_the_formulas(idx):
    got = steps_of(opt_list.optimizer_for_idx(idx, TOTAL, long_warmup=idx == 7))
    assert_close(list(got.T), list(reference(opt_list.config(idx), idx == 7).T), 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("long_warmup", [False, True])
def test_every_schedule_follows_the_formula_over_a_long_run(long_warmup):
    total, steps = 100_000, np.array([0, 1, 7, 900, 20_000, 77_777, 99_999, 100_000, 10**9])
    for c in map(opt_list.config, range(1000)):
        shape = c.warmup_fraction, c.min_learning_rate_mult, c.constant_fraction
        schedule = opt_list.warmup_hold_cosine_schedule(
            c.learning_rate, total, *shape, long_warmup=long_warmup
        )
        want = [rate(c, s, total, long_warmup) for s in steps]
        np.testing.assert_allclose(schedule(steps), want, rtol=1e-4, atol=1e-16)


def test_a_rate_that_is_held_to_the_end_never_falls():
    schedule = opt_list.warmup_hold_cosine_schedule(2.0, 10, constant_fraction=1.0)
    np.testing.assert_array_equal(schedule(np.array([0, 9, 10, 11])), 2)


@pytest.mark.parametrize("idx", [-1, 1000, 0.5, np.nan, jnp.int32(1000), np.arange(2)])
def test_a_bad_index_is_refused(idx):
    with pytest.raises(ValueError, match="config: idx must be"):
        opt_list.config(idx)
    with pytest.raises(ValueError, match="optimizer_for_idx: idx must be"):
        opt_list.optimizer_for_idx(idx, 10)


@pytest.mark.parametrize("steps", [0, -5, 0.5])
def test_training_needs_a_step(steps):
    with pytest.raises(ValueError, match="training_steps must be a whole number, at least 1"):
        opt_list.optimizer_for_idx(0, steps)


@pytest.mark.full
def test_a_traced_index_out_of_range_is_not_taken_for_another():
    def train(idx):
        return steps_of(opt_list.optimizer_for_idx(idx, TOTAL))

    steps = jax.vmap(train)(jnp.array([-1, 1000, 999]))
    assert np.isnan(steps[:2]).all()
    assert np.isfinite(steps[2]).all()


def test_hyperparams_gives_the_rate_that_the_last_update_used():
    tx, c = gx.chain(gx.clip(1.0), opt_list.optimizer_for_idx(0, 10)), opt_list.config(0)
    _, state = run(tx, make({"w": (3,)}), steps=10)
    found = gx.hyperparams(state, tx)
    assert found["learning_rate"] == pytest.approx(rate(c, 9, 10, False), rel=1e-5)
    assert found["b2"] == pytest.approx(c.beta2)
    assert gx.step_count(state) == 10
    assert gx.tree.get(state, "nu")["w"].shape == (3,)


def test_an_injected_index_can_be_set():
    tx, params = gx.inject_hyperparams(opt_list.optimizer_for_idx)(0, 10), make({"w": (3,)})
    got, _ = run(tx, params, gx.set_hyperparams(tx.init(params), idx=2))
    assert_close(got, run(opt_list.optimizer_for_idx(2, 10), params)[0], 1e-6)


def test_adamw_s_moments_carry_over_and_new_rows_start_as_under_a_fresh_optimizer():
    old, new = make({"w": (2, 3)}), make({"w": (4, 3)})
    _, before = run(gx.adamw(0.1), old, steps=20)
    tx = opt_list.nadamw_cosine(0.1, 100, constant_fraction=1.0, track_age=True)
    state = gx.migrate(tx, before, old, new, gx.surgery.Resize("w"), old_tx=gx.adamw(0.1))
    np.testing.assert_array_equal(gx.tree.get(state, "nu")["w"][:2], before[0].nu["w"])
    assert gx.step_count(state) == 20
    assert_close(run(tx, new, state)[0]["w"][2:], run(tx, new)[0]["w"][2:], 1e-6)


def test_a_traced_index_reports_the_same_hyperparameters():
    def report(idx):
        tx = opt_list.optimizer_for_idx(idx, 10)
        return gx.hyperparams(tx.init(jnp.ones(2)), tx)

    assert_close(jax.jit(report)(13), report(13), 1e-6)
