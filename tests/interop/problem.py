"""One regression problem for every framework, and the plain JAX loop that each must match."""

import jax
import jax.numpy as jnp
import numpy as np

import graftax as gx
from support.catalog import matrices

_rng = np.random.default_rng(0)
X = jnp.asarray(_rng.normal(size=(16, 3)), jnp.float32)
Y = jnp.tanh(X @ jnp.asarray(_rng.normal(size=(3, 2)), jnp.float32))
STEPS = 6

OPTIMIZERS = {
    "clipped": gx.chain(
        gx.clip_by_global_norm(0.5),
        gx.inject_hyperparams(gx.adamw)(
            gx.cosine_decay_schedule(0.1, 9), weight_decay=0.1, mask=matrices, track_age=True
        ),
    ),
    "listed": gx.opt_list.optimizer_for_idx(0, STEPS),
    "factored": gx.adafactor(0.1, min_dim_size_to_factor=2),
    "accumulated": gx.MultiSteps(gx.contrib.schedule_free_adamw(0.1), 2),
    "muon": gx.contrib.muon(0.05),
}


def mse(predictions, targets=Y):
    return jnp.mean((predictions - targets) ** 2)


def plain_loop(tx, weights, steps=STEPS):
    """Train a tanh network from `[kernel, bias, kernel, bias]`, and return its predictions."""

    def predict(w):
        return jnp.tanh(X @ w[0] + w[1]) @ w[2] + w[3]

    @jax.jit
    def step(w, state):
        updates, state = tx.update(jax.grad(lambda w: mse(predict(w)))(w), state, w)
        return gx.apply_updates(w, updates), state

    weights = [jnp.array(w) for w in weights]
    state = tx.init(weights)
    for _ in range(steps):
        weights, state = step(weights, state)
    return predict(weights)
