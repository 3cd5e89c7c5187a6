"""Parameters and training steps shared by the benchmarks."""

import jax
import jax.numpy as jnp
import numpy as np


def layers(count, shape):
    """`count` leaves of one shape, with distinct values."""
    base = np.random.default_rng(0).standard_normal(shape, np.float32)
    return {f"layer_{i}": jnp.asarray(base + np.float32(i / count)) for i in range(count)}


def blocks(leaves, width=64):
    """A transformer's pattern of shapes: many leaves, and few distinct shapes."""
    shapes = [(width, width), (width,), (width, 4 * width), (4 * width,), (4 * width, width)]
    rng = np.random.default_rng(0)
    return {
        f"block_{i}": {
            f"w{k}": jnp.asarray(rng.standard_normal(shape, np.float32))
            for k, shape in enumerate(shapes)
        }
        for i in range(leaves // len(shapes))
    }


def size_in_bytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def step_function(lib, tx):
    """An update and `apply_updates`."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return lib.apply_updates(params, updates), state

    return step


class Stepper:
    """A compiled step that donates its parameters and state. Each call takes one step."""

    def __init__(self, lib, tx, params, grads=None):
        self.grads, self.size = params if grads is None else grads, size_in_bytes(params)
        # Copied, because some of optax's first states alias the parameters.
        self.carry = jax.device_put((params, tx.init(params)), may_alias=False)
        jitted = jax.jit(step_function(lib, tx), donate_argnums=(0, 1))
        self.compiled = jitted.lower(*self.carry, self.grads).compile()

    def __call__(self):
        self.carry = jax.block_until_ready(self.compiled(*self.carry, self.grads))

    def temporaries(self):
        """XLA's temporary memory, as a percentage of the parameters' size."""
        return 100 * self.compiled.memory_analysis().temp_size_in_bytes / self.size
