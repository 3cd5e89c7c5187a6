import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import graftax as gx
from support.compare import assert_close, assert_equal
from support.devices import make_mesh
from support.training import make, run

eager_and_jitted = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def feed(tx, grads, wrap=jax.jit, dtype=jnp.float32):
    """Every update, and the last state, for one scalar parameter."""
    param, update, results = jnp.zeros((), dtype), wrap(tx.update), []
    state = tx.init(param)
    for g in grads:
        result, state = update(jnp.asarray(g, dtype), state, param)
        results.append(result.item())
    return results, state


@eager_and_jitted
@pytest.mark.parametrize("use_mean", [True, False])
def test_a_nan_does_not_outlive_its_window(wrap, use_mean):
    tx = gx.MultiSteps(gx.chain(optax.zero_nans(), gx.sgd(1.0)), 2, use_mean)
    assert feed(tx, [np.nan, 1, 1, 1], wrap)[0] == [0, 0, 0, -1 if use_mean else -2]


@eager_and_jitted
def test_the_optimizer_runs_once_a_window(wrap):
    seen = []

    def spy(updates, params):
        jax.debug.callback(lambda g: seen.append(float(g)), updates)
        return updates

    feed(gx.MultiSteps(gx.stateless(spy), 3), range(7), wrap)
    jax.effects_barrier()
    assert seen == [1, 4]


@pytest.mark.sample("not_finite-jit")
@eager_and_jitted
@pytest.mark.parametrize(
    "rule",
    [
        lambda lib: lib.skip_not_finite,
        lambda lib: functools.partial(lib.skip_large_updates, max_squared_norm=9.0),
    ],
    ids=["not_finite", "large"],
)
def test_skipped_gradients_do_not_count_as_in_optax(wrap, rule):
    grads = [1, np.nan, 3, 2, np.inf, -1, 2]
    ours, theirs = (
        feed(lib.MultiSteps(lib.adam(0.1), 2, should_skip_update_fn=rule(lib)), grads, wrap)
        for lib in (gx, optax)
    )
    assert_close(ours, theirs)


def test_a_norm_is_judged_beyond_the_range_of_float16():
    skip, report = gx.skip_large_updates(jnp.array([300, 400], jnp.float16), 0, None, 1e6)
    assert (bool(skip), float(report["norm_squared"])) == (False, 250_000)


def test_a_skip_function_must_give_one_bool():
    tx = gx.MultiSteps(gx.sgd(1.0), 2, should_skip_update_fn=lambda g, *_: (g > 0, ()))
    with pytest.raises(ValueError, match=r"should_skip_update_fn must give one bool.*\(2,\)"):
        tx.update(jnp.ones(2), tx.init(jnp.ones(2)))


def test_a_window_that_is_already_too_full_closes_with_its_true_mean():
    _, state = feed(gx.MultiSteps(gx.sgd(1.0), 8), [1, 2, 3])
    assert gx.MultiSteps(gx.sgd(1.0), 2).update(jnp.array(6.0), state)[0] == -3


def test_complex_gradients_keep_their_imaginary_part():
    assert feed(gx.MultiSteps(gx.sgd(1.0), 2), [1j, 2 + 3j], dtype=jnp.complex64)[0][1] == -1 - 2j


def test_a_sum_of_float16_gradients_does_not_overflow():
    tx = gx.MultiSteps(gx.sgd(2**-10), 2, use_grad_mean=False)
    assert feed(tx, [2**15, 2**15], dtype=jnp.float16)[0] == [0, -64]


@pytest.mark.parametrize("accumulator", [None, jnp.bfloat16, jnp.float32])
def test_a_foreign_optimizer_works_in_any_accumulator_dtype(accumulator):
    tx = gx.MultiSteps(optax.sgd(1.0, momentum=0.5), 2, accumulator_dtype=accumulator)
    assert feed(tx, [1, 3, 1, 1], dtype=jnp.bfloat16)[0] == [0, -2, 0, -2]


@pytest.mark.full
@pytest.mark.parametrize(
    "wrap",
    [
        lambda lib, tx: lib.MultiSteps(tx, 2),
        lambda lib, tx: lib.apply_if_finite(tx, 2),
        lambda lib, tx: lib.conditionally_mask(tx, lambda step: step % 2 == 1),
    ],
    ids=["MultiSteps", "apply_if_finite", "conditionally_mask"],
)
def test_derivatives_by_a_traced_rate_are_optax_s(wrap):
    def loss_after(lib, rate, param):
        tx = wrap(lib, lib.sgd(rate, momentum=0.5))

        def step(carry, _):
            updates, state = tx.update(jnp.sin(carry[0]), carry[1])
            return (carry[0] + updates, state), None

        return jnp.sum(jax.lax.scan(step, (param, tx.init(param)), length=5)[0][0] ** 2)

    def derivatives(lib):
        f, point = functools.partial(loss_after, lib), (0.3, jnp.array([1.0, 2.0]))
        return jax.jit(lambda *x: (jax.grad(jax.jit(f), (0, 1))(*x), jax.hessian(f)(*x)))(*point)

    assert_close(derivatives(gx), derivatives(optax))


def test_each_member_of_a_batch_has_its_own_window():
    tx = gx.MultiSteps(gx.sgd(1.0), 2)
    state = jax.vmap(tx.init)(jnp.zeros(2))._replace(mini_step=jnp.arange(2))
    updates, state = jax.vmap(tx.update)(jnp.full(2, 4.0), state)
    assert (updates.tolist(), state.acc_grads.tolist()) == ([0, -2], [4, 0])


def test_devices_may_meet_only_when_a_window_closes():
    tx = gx.MultiSteps(gx.stateless(lambda g, _: jax.lax.pmean(g, "data")), 2)

    def two_steps(g):
        return tx.update(3 * g, tx.update(g, tx.init(g))[1])[0]

    mesh = make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
    sharded = jax.shard_map(two_steps, mesh=mesh, in_specs=P("data"), out_specs=P())
    assert jax.jit(sharded)(jnp.array([1.0, 3.0])).tolist() == [4]


@pytest.mark.full
@pytest.mark.parametrize(
    "tx", [gx.MultiSteps(gx.adam(0.1), 2), gx.apply_if_finite(gx.adam(0.1), 2), gx.scale_by_lbfgs()]
)
def test_explicit_shardings_are_kept(tx):
    params = make({"w": (4, 2)})
    want = run(tx, params)
    mesh = make_mesh((2,), ("data",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        got = run(tx, jax.device_put(params, NamedSharding(mesh, P("data"))))
    assert got[0]["w"].sharding.spec[0] == "data"
    assert_close(got, want)


def test_multi_steps_is_a_value_with_optax_s_methods():
    tx = gx.MultiSteps(gx.adam(0.1), 2)
    assert tx == pickle.loads(pickle.dumps(tx)) != gx.MultiSteps(gx.adam(0.1), 3)
    assert repr(tx) == "MultiSteps(opt=adam(learning_rate=0.1), every_k_schedule=2)"
    assert tx.inner_opt == gx.adam(0.1)
    assert tx.gradient_transformation() == gx.MultiSteps(gx.adam(0.1), 2).gradient_transformation()
    assert [bool(tx.has_updated(feed(tx, [1] * n)[1])) for n in range(4)] == [0, 0, 1, 0]
    assert gx.step_count(feed(tx, [1] * 5)[1]) == 2


def test_a_subclass_can_override_update():
    class Doubled(gx.MultiSteps):
        def update(self, updates, state, params=None):
            return super().update(2 * updates, state, params)

    assert feed(gx.chain(Doubled(gx.sgd(1.0), 2)), [1, 3])[0] == [0, -4]


def test_wrapping_a_trained_optimizer_keeps_its_moments_and_step():
    params = make({"w": (2,)})
    _, state = run(gx.adam(0.1), params)
    wrapped = gx.migrate(gx.MultiSteps(gx.adam(0.1), 4), state, params, params)
    assert_equal(wrapped.inner_opt_state, state)
    assert (wrapped.gradient_step, wrapped.mini_step) == (3, 0)


def test_an_open_window_follows_a_resize_and_the_plan_says_so():
    tx, old, new = gx.MultiSteps(gx.sgd(1.0), 4), make({"w": (2,)}), make({"w": (3,), "b": ()})
    _, state = run(tx, old)
    plan = gx.plan_migration(tx, state, old, new, gx.surgery.Resize("w"))
    assert plan.apply(state).acc_grads["w"].tolist() == [*state.acc_grads["w"].tolist(), 0]
    assert any("3" in note for note in plan.notes)
