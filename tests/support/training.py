"""Parameters with distinct values, and states that have been trained."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np

import graftax as gx


def make(shapes, dtype=np.float32, seed=0):
    """A tree of random arrays from a tree of shapes. A leaf's values depend only on its path."""

    def draw(path, shape):
        rng = np.random.default_rng([seed, zlib.crc32(jax.tree_util.keystr(path).encode())])
        return jnp.asarray(rng.normal(size=shape).astype(dtype))

    return jax.tree.map_with_path(draw, shapes, is_leaf=lambda x: type(x) is tuple)


def grads_for(params, step=0):
    """Each element's gradient depends on that element alone."""
    return jax.tree.map(lambda p: p + jnp.sin(3 * p + step) / 2, params)


def run(tx, params, state=None, steps=3):
    """Train, and return the parameters and the state."""

    @jax.jit
    def step(params, state, i):
        updates, state = tx.update(grads_for(params, i), state, params)
        return gx.apply_updates(params, updates), state

    state = tx.init(params) if state is None else state
    for i in range(steps):
        params, state = step(params, state, float(i))
    return params, state
