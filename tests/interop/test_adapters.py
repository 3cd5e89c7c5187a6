"""The triple interface and optax."""

import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.example_libraries import optimizers, stax

import graftax as gx
from graftax.interop import from_optax, to_optax, to_triple
from interop.problem import OPTIMIZERS, STEPS, X, mse, plain_loop
from support.compare import assert_close

make_net, predict = stax.serial(stax.Dense(4), stax.Tanh, stax.Dense(2))
PARAMS = make_net(jax.random.key(0), X.shape)[1]
WEIGHTS = jax.tree.leaves(PARAMS)


def loss(params):
    return mse(predict(params, X))


def through_triple(triple):
    init, update, get_params = triple

    @jax.jit
    def step(i, state):
        return update(i, jax.grad(loss)(get_params(state)), state)

    state = init(PARAMS)
    for i in range(STEPS):
        state = step(i, state)
    return state, predict(get_params(state), X)


def through_optax(tx):
    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        extra_args = {"value": value, "grad": grads, "value_fn": loss}
        updates, state = tx.update(grads, state, params, **extra_args)
        return optax.apply_updates(params, updates), state

    params, state = PARAMS, tx.init(PARAMS)
    for _ in range(STEPS):
        params, state = step(params, state)
    return predict(params, X)


@pytest.mark.sample("listed")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stax_network_trains_through_the_triple_and_through_optax(name):
    tx = OPTIMIZERS[name]
    want = plain_loop(tx, WEIGHTS)
    assert_close(through_triple(to_triple(tx))[1], want, 1e-5)
    assert_close(through_optax(optax.chain(optax.identity(), to_optax(tx))), want, 1e-5)


def test_the_triple_stands_in_for_jax_s_own():
    triple = to_triple(gx.inject_hyperparams(gx.adam)(0.1))
    state, got = through_triple(triple)
    assert isinstance(triple, optimizers.Optimizer)
    assert_close(got, through_triple(optimizers.adam(0.1))[1], 1e-4)
    assert gx.step_count(state) == STEPS
    frozen = gx.set_hyperparams(state, learning_rate=0.0)
    assert_close(triple.update_fn(0, PARAMS, frozen).params, state.params, 0)


def test_the_triple_passes_extra_arguments():
    init, update, get_params = to_triple(gx.polyak_sgd())
    assert get_params(update(0, jnp.float32(4), init(jnp.float32(4)), value=8.0)) == 2


@pytest.mark.sample("polyak_sgd")
@pytest.mark.parametrize("name", ["polyak_sgd", "lbfgs"])
def test_extra_arguments_survive_nesting_either_way(name):
    ours, theirs = getattr(gx, name)(), getattr(optax, name)()
    want = through_optax(theirs)
    inside = gx.chain(gx.identity(), from_optax(optax.chain(to_optax(ours), optax.identity())))
    outside = optax.named_chain(
        ("a", to_optax(gx.chain(from_optax(theirs), from_optax(optax.scale(1)))))
    )
    assert_close(through_optax(inside), want, 1e-3)
    assert_close(through_optax(outside), want, 1e-5)
    assert_close(through_optax(optax.chain(ours)), want, 1e-3)


def test_each_direction_gives_its_library_s_class_and_a_round_trip_changes_nothing():
    tx = gx.adam(0.1)
    assert isinstance(to_optax(tx), optax.GradientTransformationExtraArgs)
    assert isinstance(from_optax(optax.scale(1)), gx.GradientTransformationExtraArgs)
    assert from_optax(to_optax(tx)) == tx
    assert repr(from_optax(to_optax(tx))) == "adam(learning_rate=0.1)"


@pytest.mark.parametrize("name", ["to_triple", "to_optax", "from_optax", "to_keras"])
def test_a_factory_is_no_transformation(name):
    with pytest.raises(TypeError, match=f"{name}: tx must be a transformation.* Call the factory"):
        getattr(gx.interop, name)(gx.adam)


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("optax", lambda: to_optax(gx.identity())),
        ("keras", lambda: gx.interop.to_keras(gx.identity())),
        ("flax.nnx", lambda: gx.interop.migrate_nnx(None, None)),
    ],
)
def test_a_missing_extra_gives_the_install_command(module, call, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {module.partition('.')[0]}"):
        call()
