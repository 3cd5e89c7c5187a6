import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import graftax as gx
from graftax.surgery import Resize
from support.compare import assert_close
from support.training import make, run


def test_a_cycle_of_one_step_is_the_plain_optimizer():
    params, plain = make((3,)), gx.sgd(0.1, momentum=0.9)
    tx = gx.contrib.sam(plain, gx.sgd(0.5), sync_period=1)
    assert_close(run(tx, params)[0], run(plain, params)[0], 1e-6)


def test_the_idle_optimizer_s_nan_does_not_leak():
    tx, g = gx.contrib.sam(gx.sgd(1.0), optax.contrib.normalize()), jnp.ones(1)
    _, state = tx.update(g, tx.init(g), g)
    assert jax.jit(tx.update)(0 * g, state, g)[0].tolist() == [0]


def test_16_bit_parameters_come_back_exactly():
    params = make((64,)).astype(jnp.bfloat16) / 100
    tx = gx.contrib.sam(gx.set_to_zero(), gx.sgd(3.0))
    assert_close(run(tx, params, steps=2)[0], params, 0)


def test_foreign_optimizers_work_inside():
    params = make((3,))
    ours, theirs = (
        run(lib.contrib.sam(optax.adamw(0.1), optax.adam(0.05), 3, False), params, steps=7)
        for lib in (gx, optax)
    )
    assert_close(ours, theirs)


def test_opaque_mode_averages_the_inner_gradients_over_the_batch_axis():
    def update(lib, target):
        ascent = lib.sgd(0.2, momentum=0.5)
        tx, p = lib.contrib.sam(lib.sgd(0.1), ascent, 3, True, True, "batch"), jnp.ones(2)
        return tx.update(p, tx.init(p), p, grad_fn=lambda p, i: (i + 1) * (p - target))

    ours, theirs = (
        jax.vmap(lambda x, lib=lib: update(lib, x), axis_name="batch")(make((3, 2)))
        for lib in (gx, optax)
    )
    assert_close(ours, theirs)


def test_opaque_mode_names_what_it_lacks():
    tx, p = gx.contrib.sam(gx.sgd(0.1), gx.sgd(0.1), opaque_mode=True), jnp.ones(1)
    with pytest.raises(TypeError, match="sam needs grad_fn"):
        tx.update(p, tx.init(p), p)


def test_weights_added_during_an_ascent_stay_where_they_are_put():
    tx, start = gx.contrib.sam(gx.set_to_zero(), gx.sgd(0.5)), make({"w": (2,)})
    old, state = run(tx, start, steps=1)
    new = {"w": jnp.append(old["w"], 7.0), "added": jnp.array([5.0])}
    back, _ = run(tx, new, gx.migrate(tx, state, old, new, Resize("w")), steps=1)
    assert_close(back, {"w": np.append(start["w"], 7.0), "added": np.array([5.0])}, 1e-6)


def test_normalize_keeps_zeros_and_takes_16_bit_norms_in_float32():
    tx = gx.contrib.normalize()
    assert tx.update(jnp.zeros(2), gx.EmptyState())[0].tolist() == [0, 0]
    large = jnp.array([300, 400], jnp.float16)
    assert_close(tx.update(large, gx.EmptyState())[0], np.array([0.6, 0.8]), 1e-3)
