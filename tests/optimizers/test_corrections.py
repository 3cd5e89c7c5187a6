"""Where optax departs from a paper by accident, and states that were saved with its numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import graftax as gx
from support.catalog import lookup
from support.grid import sampled


def steps_of(tx, gradients):
    x, update = np.float32(0), jax.jit(tx.update)
    state, steps = tx.init(x), []
    for g in gradients:
        step, state = update(np.float32(g), state, x)
        x += np.float32(step)
        steps.append(float(step))
    return steps


def test_rprop_steps_at_once():
    steps = steps_of(gx.rprop(0.1), [1, 1, -1, -1, -1])
    assert steps == pytest.approx([-0.1, -0.12, 0, 0.06, 0.072])


def test_adan_weighs_the_difference_by_b2():
    assert steps_of(gx.scale_by_adan(), [1, 2, -1]) == pytest.approx([1, 0.907, -0.014], abs=1e-3)


def test_acprop_takes_the_variance_about_the_new_mean():
    assert steps_of(gx.contrib.scale_by_acprop(), [1, 2]) == pytest.approx([1, 2 / 0.9], rel=1e-4)


@pytest.mark.parametrize("wrap", [lambda factory: factory, gx.inject_hyperparams])
def test_schedule_free_weighs_a_step_by_the_rate_that_it_had(wrap):
    tx = wrap(gx.contrib.schedule_free_sgd)(1.0, warmup_steps=4)
    assert np.cumsum(steps_of(tx, [1, 1, 1])) == pytest.approx([0, -0.25, -0.66])


def test_momo_s_weight_decay_divides_the_step_too():
    tx, x = gx.contrib.momo(1.0, weight_decay=1.0), jnp.float32(1)
    assert x + jax.jit(tx.update)(0.5, tx.init(x), x, value=9.0)[0] == (1 - 0.5) / 2


def descend(tx, loss, x, state, steps):
    def step(carry, _):
        x, state = carry
        value, grad = jax.value_and_grad(loss)(x)
        updates, state = tx.update(grad, state, x, value=value)
        return (x + updates, state), value

    return jax.lax.scan(step, (x, state), length=steps)


def test_lbfgs_skips_negative_curvature_and_descends():
    tx, x = gx.lbfgs(1.0, linesearch=None), jnp.float32(0.1)
    (x, _), losses = descend(tx, jnp.cos, x, tx.init(x), 30)
    assert np.all(np.diff(losses[:6]) < 0)
    assert np.cos(x) == pytest.approx(-1)


def test_lbfgs_forgets_the_negative_curvature_in_a_saved_state():
    old, x = optax.lbfgs(1.0, linesearch=None), jnp.float32(0.1)
    (_, state), _ = descend(old, jnp.cos, x, old.init(x), 3)
    assert state[0].weights_memory.min() < 0
    updates, state = gx.lbfgs(1.0, linesearch=None).update(-jnp.sin(x), state, x)
    assert updates == pytest.approx(np.sin(0.1))
    assert state[0].weights_memory.min() == 0


CORRECTED = {
    "rprop": (0.01,),
    "adan": (0.02,),
    "contrib.acprop": (0.01,),
    "contrib.momo": (0.01, 0.9, 0.0, 0.1),
    "contrib.momo_adam": (0.02, 0.9, 0.999, 1e-8, 0.0, 0.1),
    "contrib.schedule_free_sgd": (0.01, 10),
    "contrib.schedule_free_adamw": (0.02, 10),
}


@pytest.mark.parametrize("name", sampled(CORRECTED, "rprop", "contrib.schedule_free_sgd"))
def test_a_state_saved_with_the_old_numbers_opens_whole_and_trains_on(name):
    """The first release had optax's numbers."""

    def loss(x):
        return jnp.sum(jnp.array([1.0, 3.0]) * (x - 2) ** 2)

    old, new = (lookup(lib, name)(*CORRECTED[name]) for lib in (optax, gx))
    (x, saved), _ = descend(old, loss, jnp.zeros(2), old.init(jnp.zeros(2)), 6)
    state = gx.from_flat(gx.to_flat(saved), like=new.init(x))
    for a, b in zip(jax.tree.leaves(state), jax.tree.leaves(saved), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
    ours, theirs = (descend(tx, loss, x, s, 12)[1] for tx, s in [(new, state), (old, saved)])
    assert np.all(np.diff(ours) < 0)
    assert ours[0] - ours[-1] == pytest.approx(theirs[0] - theirs[-1], rel=0.25)
