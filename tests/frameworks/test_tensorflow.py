"""`to_tensorflow` trains in a Session with JAX's numbers."""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import graftax as gx
from graftax.interop import to_tensorflow

v1 = tf.compat.v1
START = {
    "table": np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 2),
    "fc/w": np.float32([1, -2]),
}
ROWS = np.array([2, 0, 2])


def loss_of(numpy, table_rows, w):
    return numpy.sum((table_rows * w - 0.5) ** 2)


def jax_run(tx, steps):
    @jax.jit
    def step(params, state):
        grads = jax.grad(lambda p: loss_of(jnp, p["table"][ROWS], p["fc/w"]))(params)
        updates, state = tx.update(grads, state, params)
        return gx.apply_updates(params, updates), state

    params, state = START, tx.init(START)
    for _ in range(steps):
        params, state = step(params, state)
    return params


def graph(**options):
    """The variables, and a loss whose gradient for the table is IndexedSlices."""
    params = {name: v1.get_variable(name, initializer=x, **options) for name, x in START.items()}
    return params, loss_of(tf.experimental.numpy, tf.gather(params["table"], ROWS), params["fc/w"])


def assert_close(got, want):
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-5, atol=1e-7)
        assert not np.allclose(got[name], START[name], rtol=1e-4)


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


OPTIMIZERS = {
    "list": gx.opt_list.optimizer_for_idx(0, 10),
    "prng-key": gx.noisy_sgd(0.1, key=jax.random.key(0)),
    "starts-from-weights": gx.contrib.schedule_free_adamw(0.1),
    "masked": gx.lazy(gx.adamw(0.1, weight_decay=0.1), mask=lambda p: {n: n == "table" for n in p}),
}


@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_run_has_jax_s_numbers_and_goes_on_from_a_saver(tx, tmp_path):
    for first in True, False:
        with tf.Graph().as_default(), v1.Session() as session:
            (params, loss), global_step = graph(), v1.train.get_or_create_global_step()
            train, saver = to_tensorflow(tx).minimize(loss, global_step), v1.train.Saver()
            if first:
                session.run(v1.global_variables_initializer())
            else:
                saver.restore(session, str(tmp_path / "run"))
            for _ in range(4):
                session.run(train)
            saver.save(session, str(tmp_path / "run"), write_meta_graph=False)
            got, steps = session.run([params, global_step])
    assert steps == 8
    assert_close(got, jax_run(tx, 8))


@pytest.mark.parametrize("use_resource", [True, False])
def test_a_variable_without_a_gradient_is_left_alone(session, use_resource):
    tx = gx.adamw(0.1, weight_decay=0.5)
    (params, loss), optimizer = graph(use_resource=use_resource), to_tensorflow(tx)
    unused = v1.get_variable("unused", initializer=1.0)
    pairs = optimizer.compute_gradients(loss)
    assert isinstance(pairs[0][0], tf.IndexedSlices)
    assert pairs[2][0] is None
    train = optimizer.apply_gradients(pairs)
    session.run(v1.global_variables_initializer())
    session.run(train)
    assert session.run(unused) == 1
    assert_close(session.run(params), jax_run(tx, 1))
    assert "graftax/0/mu/fc/w:0" in [v.name for v in optimizer.variables()]
    assert len(optimizer.variables()) == 5
    with pytest.raises(ValueError, match="no gradient"):
        optimizer.apply_gradients(pairs[2:])


def test_training_ops_share_their_state(session):
    tx = gx.adam(0.1)
    (params, loss), optimizer = graph(), to_tensorflow(tx)
    trains = optimizer.minimize(loss), optimizer.minimize(loss)
    session.run(v1.global_variables_initializer())
    for train in trains * 2:
        session.run(train)
    assert_close(session.run(params), jax_run(tx, 4))


def test_state_that_spans_variables_is_not_shared_with_others(session):
    a, b = (v1.get_variable(name, initializer=[1.0, 2.0]) for name in "ab")
    optimizer = to_tensorflow(gx.flatten(gx.sgd(0.1, momentum=0.9)))
    optimizer.minimize(a**2)
    with pytest.raises(ValueError, match="made for other variables"):
        optimizer.minimize(b**2)


def test_state_starts_from_the_weights_as_they_are(session):
    w = v1.get_variable("w", (3,), initializer=v1.random_normal_initializer())
    optimizer = to_tensorflow(gx.contrib.schedule_free_sgd(0.1))
    optimizer.minimize(tf.reduce_sum(w**2))
    (z,) = (v for v in optimizer.variables() if v.name.endswith("z/w:0"))
    session.run(v1.global_variables_initializer())
    np.testing.assert_array_equal(*session.run([z, w]))
    session.run(w.assign([1, 2, 3]))
    session.run(v1.variables_initializer(optimizer.variables()))
    assert session.run(z).tolist() == [1, 2, 3]


def test_extra_arguments_and_constraints(session):
    w = v1.get_variable("w", initializer=[2.0, -2.0], constraint=tf.nn.relu)
    loss, optimizer = tf.reduce_sum(w**2), to_tensorflow(gx.polyak_sgd())
    train = optimizer.apply_gradients(optimizer.compute_gradients(loss), value=loss)
    session.run(v1.global_variables_initializer())
    session.run(train)
    np.testing.assert_allclose(session.run(w), [1, 0], rtol=1e-6)


def test_float64_is_not_rounded_silently(session):
    w = v1.get_variable("w", initializer=np.ones(1))
    with pytest.raises(TypeError, match="jax_enable_x64"):
        to_tensorflow(gx.sgd(0.1)).minimize(w**2)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_tensorflow_2_trains_and_restores_a_checkpoint(wrap, tmp_path):
    tx = gx.adam(0.1)

    def run(restore):
        params, optimizer = {n: tf.Variable(x) for n, x in START.items()}, to_tensorflow(tx)
        checkpoint = tf.train.Checkpoint(params=list(params.values()), optimizer=optimizer)
        if restore:
            checkpoint.read(str(tmp_path / "run"))

        def loss():
            return loss_of(tf.experimental.numpy, tf.gather(params["table"], ROWS), params["fc/w"])

        @wrap
        def step():
            optimizer.minimize(loss, var_list=list(params.values()))

        step(), step()
        checkpoint.write(str(tmp_path / "run"))
        return {name: v.numpy() for name, v in params.items()}

    run(restore=False)
    assert_close(run(restore=True), jax_run(tx, 4))


def test_the_manual_s_example_runs(tmp_path, monkeypatch):
    text, scope = (pathlib.Path(__file__).parents[2] / "docs/tensorflow.md").read_text(), {}
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(block, scope)
    assert (tmp_path / "checkpoint").exists()
