import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import graftax as gx
from support.compare import assert_close, assert_equal, layout
from support.training import grads_for, make, run

PARAMS = make({"body": {"kernel": (2, 3), "bias": (3,)}, "head": (3,)})
FROZEN = {"body": True, "head": False}


def odd(step):
    return step % 2 == 1


WRAPPERS = {
    "MultiSteps": lambda tx: gx.MultiSteps(tx, 2),
    "pair": lambda tx: gx.MultiSteps(tx, 2).gradient_transformation(),
    "apply_if_finite": lambda tx: gx.apply_if_finite(tx, 2),
    "conditionally_mask": lambda tx: gx.conditionally_mask(tx, odd),
    "conditionally_transform": lambda tx: gx.conditionally_transform(tx, odd),
    "flatten": gx.flatten,
    "lookahead": lambda tx: gx.lookahead(tx, 2, 0.5),
    "monitor": lambda tx: gx.monitor({"first": gx.global_norm, "step": tx}),
    "selective_transform": lambda tx: gx.selective_transform(tx, freeze_mask=FROZEN),
    "with_extra_args_support": lambda tx: gx.with_extra_args_support(
        gx.GradientTransformation(*tx)
    ),
    "lbfgs": lambda tx: gx.lbfgs(linesearch=tx),
}
each_wrapper = pytest.mark.parametrize("name", WRAPPERS)


@each_wrapper
@pytest.mark.parametrize("inject", [False, True])
def test_hyperparams_sees_through(name, inject):
    tx = WRAPPERS[name]((gx.inject_hyperparams(gx.sgd) if inject else gx.sgd)(0.25, 0.5))
    found = gx.hyperparams(tx.init(PARAMS), tx)
    assert (found["learning_rate"], found["momentum"]) == (0.25, 0.5)


@pytest.mark.sample("MultiSteps", "lookahead", "flatten")
@each_wrapper
def test_a_foreign_pair_gets_the_extra_arguments_that_it_accepts(name):
    seen = []

    def update(updates, state, params=None, *, loss):
        seen.append(loss)
        return updates, state

    tx = WRAPPERS[name](optax.GradientTransformation(lambda params: (), update))
    params = gx.LookaheadParams.init_synced(PARAMS) if name == "lookahead" else PARAMS
    tx.update(PARAMS, tx.init(params), params, loss=3.0, unused=1)
    assert seen == [3.0]


@pytest.mark.sample("MultiSteps")
@pytest.mark.parametrize("name", sorted(WRAPPERS.keys() - {"pair", "lbfgs", "lookahead"}))
def test_moments_follow_a_grown_model(name):
    tx = WRAPPERS[name](gx.sgd(0.1, 0.9))
    _, state = run(tx, PARAMS, steps=2)
    new = PARAMS | make({"head": (4,)})
    grown = gx.migrate(tx, state, PARAMS, new, gx.surgery.Resize("head"))
    before, after = (jax.tree.leaves(gx.tree.get(s, "trace"))[-1] for s in (state, grown))
    assert np.any(before)
    assert after.tolist() == [*before.tolist(), 0]
    assert layout(grown) == layout(tx.init(new))


@pytest.mark.sample("adamw-jit")
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "inner",
    [
        lambda lib: lib.adamw(0.1),
        lambda lib: optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.adam(0.1)),
        lambda lib: lib.scale_by_lbfgs(2),
    ],
    ids=["adamw", "foreign", "lbfgs"],
)
def test_gradients_that_are_not_finite_are_rejected_as_in_optax(wrap, inner):
    def history(lib, wrap):
        tx, params, found = lib.apply_if_finite(inner(lib), 2), PARAMS, []
        state, update = tx.init(params), wrap(tx.update)
        for i, extra in enumerate([np.nan, 0, np.inf, -np.inf, 0, 0]):
            grads = grads_for(params, i)
            grads["head"] = grads["head"].at[1].add(extra)
            updates, state = update(grads, state, params)
            params = lib.apply_updates(params, updates)
            found.append((updates, state))
        return found

    assert_close(history(gx, wrap), history(optax, jax.jit))


def test_too_many_bad_gradients_in_a_row_get_through():
    tx, found = gx.apply_if_finite(gx.sgd(1.0), 1), []
    state = tx.init(0.0)
    for g in [np.inf, np.inf, 3e38]:
        update, state = jax.jit(tx.update)(jnp.float32(g), state)
        found.append((float(update), int(state.notfinite_count)))
    assert found == [(0, 1), (-np.inf, 2), (np.float32(-3e38), 0)]


def test_a_rejected_gradient_leaves_derivatives_finite():
    def moved(rate):
        tx = gx.apply_if_finite(gx.adam(rate), 2)
        first, state = tx.update(jnp.array([np.nan, 1.0]), tx.init(jnp.zeros(2)))
        return jnp.sum(first + tx.update(jnp.ones(2), state)[0])

    assert jax.jit(jax.grad(moved))(0.1) == pytest.approx(-2, rel=1e-4)


def test_a_state_that_changes_its_structure_is_refused_by_path():
    tx = gx.conditionally_mask(optax.monitor({"total": jnp.sum}), odd)
    with pytest.raises(ValueError, match="'measurements/total'"):
        tx.update(jnp.ones(2), tx.init(jnp.ones(2)))


@pytest.mark.sample("freeze")
@pytest.mark.parametrize(
    "build",
    [
        lambda lib: lib.chain(lib.adam(0.1), lib.freeze(FROZEN)),
        lambda lib: lib.selective_transform(lib.adamw(0.1), freeze_mask=FROZEN),
        lambda lib: lib.monitor({"z": first_sum, "a": lib.measure_with_ema(first_sum, 0.5)}),
    ],
    ids=["freeze", "selective_transform", "monitor"],
)
def test_numbers_and_trained_layout_are_optax_s(build):
    ours, theirs = (run(build(lib), PARAMS) for lib in (gx, optax))
    assert_close(ours, theirs)
    assert layout(ours) == layout(theirs)
    assert_close(run(build(gx), *theirs), run(build(optax), *theirs))


def first_sum(updates):
    return jax.tree.leaves(updates)[0].sum()


def test_a_freeze_mask_may_be_a_function():
    tx = gx.selective_transform(gx.sgd(1.0), freeze_mask=lambda p: gx.tree.mask(p, "**/kernel"))
    updates, _ = tx.update(PARAMS, tx.init(PARAMS))
    assert [bool(u.any()) for u in jax.tree.leaves(updates)] == [True, False, True]


def test_monitors_that_order_their_measures_differently_are_not_equal():
    assert gx.monitor({"a": jnp.sum, "b": jnp.max}) != gx.monitor({"b": jnp.max, "a": jnp.sum})


def test_a_moving_measure_can_be_called_alone_and_can_average_a_count():
    tx = gx.measure_with_ema(lambda g: jnp.sum(g["head"] != 0), 0.5, debias=False)
    assert tx.update(PARAMS, tx.init(PARAMS), PARAMS)[0] == 1.5


def test_a_snapshot_of_the_updates_themselves_aliases_nothing():
    param = jnp.ones(2)
    kept = gx.snapshot("last", lambda g: g).init(param).measurement["last"]
    assert kept.unsafe_buffer_pointer() != param.unsafe_buffer_pointer()


def test_a_plain_function_may_reduce_per_example_gradients():
    tx = gx.stateless_with_tree_map(lambda g, p: g.mean(0))
    assert tx.update(jnp.eye(2), tx.init(None), jnp.ones(2))[0].tolist() == [0.5, 0.5]


def test_lookahead_resets_to_a_first_state_without_a_nan():
    tx, params = gx.lookahead(gx.trace(0.5), 1, 0.5, True), gx.LookaheadParams(1.0, 1.0)
    assert tx.update(jnp.float32(np.nan), tx.init(params), params)[1].fast_state.trace == 0


def test_lookahead_says_what_it_needs():
    tx, pair = gx.lookahead(gx.sgd(1.0), 2, 0.5), gx.LookaheadParams.init_synced(PARAMS)
    with pytest.raises(TypeError, match="init_synced"):
        tx.update(PARAMS, tx.init(pair), PARAMS)
    with pytest.raises(TypeError, match=r"params\.fast"):
        tx.update(pair, tx.init(pair), pair)


def test_lookahead_works_within_a_chain_and_within_multi_steps():
    tx = gx.MultiSteps(gx.chain(gx.clip(1.0), gx.lookahead(gx.sgd(1.0), 1, 0.25)), 2)
    params = gx.LookaheadParams.init_synced(jnp.zeros((), jnp.float16))
    state = tx.init(params)
    for want in 0, -0.25:
        updates, state = jax.jit(tx.update)(jnp.float16(3), state, params)
        assert_equal(updates, gx.LookaheadParams.init_synced(jnp.float16(want)))


def test_lookahead_s_moments_follow_a_grown_model():
    tx = gx.lookahead(gx.trace(0.5), 4, 0.5)
    old, new = (gx.LookaheadParams.init_synced({"w": jnp.ones(n)}) for n in (2, 3))
    _, state = tx.update(old.fast, tx.init(old), old)
    grown = gx.migrate(tx, state, old, new, gx.surgery.Resize("w"))
    assert (grown.fast_state.trace["w"].tolist(), grown.steps_since_sync) == ([1, 1, 0], 1)
