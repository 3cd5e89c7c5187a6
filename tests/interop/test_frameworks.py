"""Linen, NNX, Equinox and Haiku, which need no adapter."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import graftax as gx
from graftax.surgery import Resize
from interop.problem import OPTIMIZERS, STEPS, X, Y, mse, plain_loop
from support.compare import assert_close
from support.devices import make_mesh

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
KEY = jax.random.key(0)


class Run:
    """A network and its optimizer, with `params`, `state`, `step`, `predict` and `weights`."""

    def __init__(self, tx, outputs=2):
        self.tx, self.traces, self.targets = tx, 0, jnp.tile(Y, 2)[:, :outputs]
        self.build(outputs)

    def loss(self, predictions):
        self.traces += 1
        return mse(predictions, self.targets)

    def train(self, steps=STEPS):
        for _ in range(steps):
            self.step()
        return self

    def weights(self):
        return [gx.tree.at(self.params, path) for path in self.paths]


class Linen(Run):
    paths = ("body/kernel", "body/bias", "head/kernel", "head/bias")

    class Net(linen.Module):
        outputs: int

        @linen.compact
        def __call__(self, x):
            return linen.Dense(self.outputs, name="head")(jnp.tanh(linen.Dense(4, name="body")(x)))

    def build(self, outputs):
        net = self.Net(outputs)
        self.ts = TrainState.create(
            apply_fn=net.apply, params=net.init(KEY, X)["params"], tx=self.tx
        )

        def step(ts):
            grads = jax.grad(lambda p: self.loss(ts.apply_fn({"params": p}, X)))(ts.params)
            return ts.apply_gradients(grads=grads)

        self.ts, self.jitted = self.ts.replace(step=jnp.int32(0)), jax.jit(step)

    params = property(lambda self: self.ts.params)
    state = property(lambda self: self.ts.opt_state)

    def put(self, params, state):
        self.ts = self.ts.replace(params=params, opt_state=state)

    def step(self):
        self.ts = self.jitted(self.ts)

    def predict(self):
        return self.ts.apply_fn({"params": self.params}, X)


class Nnx(Run):
    paths = Linen.paths

    class Net(nnx.Module):
        def __init__(self, outputs):
            self.body = nnx.Linear(3, 4, rngs=nnx.Rngs(0))
            self.head = nnx.Linear(4, outputs, rngs=nnx.Rngs(1))

        def __call__(self, x):
            return self.head(jnp.tanh(self.body(x)))

    def build(self, outputs):
        self.net = self.Net(outputs)
        self.optimizer = nnx.Optimizer(self.net, self.tx, wrt=nnx.Param)

        @nnx.jit
        def step(net, optimizer):
            optimizer.update(net, nnx.grad(lambda net: self.loss(net(X)))(net))

        self.step = lambda: step(self.net, self.optimizer)

    params = property(lambda self: nnx.state(self.net, nnx.Param))
    state = property(lambda self: self.optimizer.opt_state)

    def put(self, params, state):
        nnx.update(self.net, params)
        self.optimizer.opt_state = gx.from_flat(gx.to_flat(state), self.state)

    def predict(self):
        return self.net(X)

    def weights(self):
        return [jax.tree.leaves(variable)[0] for variable in super().weights()]


class Functional(Run):
    def start(self, params):
        @jax.jit
        def step(params, state):
            grads = jax.grad(lambda p: self.loss(self.apply(p)))(params)
            updates, state = self.tx.update(grads, state, params)
            return self.apply_updates(params, updates), state

        self.put(params, self.tx.init(params))
        self.step = lambda: self.put(*step(self.params, self.state))

    def put(self, params, state):
        self.params, self.state = params, state

    def predict(self):
        return self.apply(self.params)


class Equinox(Functional):
    paths = ("layers/0/weight", "layers/0/bias", "layers/1/weight", "layers/1/bias")
    apply_updates = staticmethod(eqx.apply_updates)

    def build(self, outputs):
        params, rest = eqx.partition(eqx.nn.MLP(3, outputs, 4, 1, jnp.tanh, key=KEY), eqx.is_array)
        self.apply = lambda params: jax.vmap(eqx.combine(params, rest))(X)
        self.start(params)


class Haiku(Functional):
    paths = ("mlp/~/linear_0/w", "mlp/~/linear_0/b", "mlp/~/linear_1/w", "mlp/~/linear_1/b")
    apply_updates = staticmethod(gx.apply_updates)

    def build(self, outputs):
        net = hk.transform(lambda x: hk.nets.MLP([4, outputs], activation=jnp.tanh)(x))
        self.apply = lambda params: net.apply(params, None, X)
        self.start(net.init(KEY, X))


each_framework = pytest.mark.parametrize("framework", [Linen, Nnx, Equinox, Haiku])


@pytest.mark.sample("accumulated-Linen", "accumulated-Nnx")
@each_framework
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_matches_a_plain_loop(framework, name):
    run = framework(OPTIMIZERS[name])
    weights, before = run.weights(), mse(run.predict())
    tx = OPTIMIZERS[name]
    if framework is Equinox:
        # Its kernels are transposed, which Muon's scaling would see.
        tx = gx.chain(transposed, tx_on_transposes(tx), transposed)
        weights = [w.T for w in weights]
    assert_close(run.train().predict(), plain_loop(tx, weights), 1e-5)
    assert mse(run.predict()) < before
    assert run.traces == 1


transposed = gx.GradientTransformation(
    gx.init_empty_state, lambda g, state: ([x.T for x in g], state)
)


def tx_on_transposes(tx):
    return gx.GradientTransformation(
        lambda p: tx.init([x.T for x in p]), lambda g, s, p: tx.update(g, s, [x.T for x in p])
    )


@each_framework
def test_patterns_choose_what_is_frozen_and_what_decays(framework):
    def labels(params):
        return gx.tree.labels(params, {framework.paths[0].rpartition("/")[0]: "frozen"}, "trained")

    def kernels(params):
        return gx.tree.mask(params, "**/{kernel,weight,w}")

    only_decay = gx.chain(gx.set_to_zero(), gx.add_decayed_weights(-0.5, kernels))
    run = framework(gx.partition({"frozen": gx.set_to_zero(), "trained": only_decay}, labels))
    run.put(jax.tree.map(lambda p: p + 1, run.params), run.state)
    before = run.weights()
    want = [w * share for w, share in zip(before, [1, 1, 0.5, 1], strict=True)]
    assert_close(run.train(1).weights(), want, 0)


@each_framework
def test_the_rate_is_read_and_set_without_recompiling(framework):
    run = framework(gx.chain(gx.clip(1.0), gx.inject_hyperparams(gx.adam)(0.25))).train(1)
    assert gx.hyperparams(run.state)["learning_rate"] == 0.25
    assert jax.tree.leaves(gx.tree.get(run.state, "learning_rate")) == [0.25]
    state = gx.set_hyperparams(run.state, learning_rate=0.0)
    if framework is Nnx:
        run.optimizer.opt_state = state
    else:
        run.put(run.params, state)
    before = run.weights()
    assert_close(run.train(2).weights(), before, 0)
    assert (run.traces, gx.step_count(run.state)) == (1, 3)


@pytest.mark.full
@each_framework
def test_a_checkpoint_resumes_in_a_wider_model(framework, tmp_path):
    tx = gx.inject_hyperparams(gx.adamw)(gx.linear_schedule(0.1, 0.01, 9), track_age=True)
    old = framework(tx).train(3)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"state": old.state})
        checkpointer.wait_until_finished()
        raw = checkpointer.restore(tmp_path / "saved")["state"]

    def resume(outputs, *edits):
        new = framework(tx, outputs)
        pairs = zip(jax.tree.leaves(old.params), jax.tree.leaves(new.params), strict=True)
        leaves = [b.at[tuple(map(slice, a.shape))].set(a) for a, b in pairs]
        params = jax.tree.unflatten(jax.tree.structure(new.params), leaves)
        new.put(params, gx.migrate(tx, raw, old.params, params, *edits, old_tx=tx))
        return new

    same, wider = resume(2), resume(3, Resize(framework.paths[2].rpartition("/")[0]))
    for path, moment in gx.to_flat(old.state).items():
        kept = gx.to_flat(wider.state)[path][tuple(map(slice, moment.shape))]
        np.testing.assert_array_equal(kept, moment, path)
    before = mse(wider.predict(), wider.targets)
    assert mse(wider.train().predict(), wider.targets) < before
    assert gx.step_count(wider.state) == 3 + STEPS
    assert_close(same.train().predict(), old.train().predict(), 0)


@pytest.mark.full
@pytest.mark.parametrize("name", ["clipped", "accumulated"])
def test_nnx_state_follows_the_sharding_names_of_its_parameters(name):
    with jax.set_mesh(make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        net = nnx.Linear(3, 2, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(net, OPTIMIZERS[name], wrt=nnx.Param)

        @nnx.jit
        def step(net, optimizer):
            optimizer.update(net, nnx.grad(lambda net: mse(net(X)))(net))

        before = mse(net(X))
        for _ in range(4):
            step(net, optimizer)
        assert mse(net(X)) < before
        (nu,) = gx.tree.select(optimizer.opt_state, "**/nu/kernel").values()
        assert nu.sharding.spec == jax.P(None, "model")
