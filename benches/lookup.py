"""Reading and setting the learning rate in a large state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import graftax as gx
from graftax import tree, tree_utils
from harness import Row, duration, interleave, median_ratio, speedup


def state_of(library, leaves):
    """A state of clipped, injected AdamW with about so many leaves, each its own array."""
    tx = library.chain(
        library.clip_by_global_norm(1.0), library.inject_hyperparams(library.adamw)(1e-3)
    )
    clip, injected = tx.init({"w": jnp.zeros(2)})
    adam, *others = injected.inner_state

    def moments():
        # `init` itself would take most of the run.
        arrays = iter(jax.device_put([np.zeros(2, np.float32) for _ in range(leaves // 2)]))
        return {
            f"layer_{i}": {name: next(arrays) for name in ("bias", "kernel")}
            for i in range(leaves // 4)
        }

    adam = adam._replace(mu=moments(), nu=moments())
    # Like any state that comes out of `jit`, it has its dicts in sorted order.
    return jax.tree.map(lambda x: x, (clip, injected._replace(inner_state=(adam, *others))))


def against_optax():
    theirs, ours = state_of(optax, 10_000), state_of(gx, 10_000)
    yield speedup(
        "`tree_get`, 10,000 leaves",
        optax=lambda: optax.tree_utils.tree_get(theirs, "learning_rate"),
        graftax=lambda: tree_utils.tree_get(ours, "learning_rate"),
        at_least=100,
        calls=5,
    )
    yield speedup(
        "`tree_set`, 10,000 leaves",
        optax=lambda: optax.tree_utils.tree_set(theirs, learning_rate=0.1),
        graftax=lambda: tree_utils.tree_set(ours, learning_rate=0.1),
        at_least=150,
        calls=5,
    )


def indexed_calls(leaves):
    state = state_of(gx, leaves)
    index = tree.PathIndex(state)
    return {
        "get": lambda: index.get(state, "learning_rate"),
        "set": lambda: index.set(state, learning_rate=0.1),
    }


def index_growth():
    small, large = indexed_calls(1_000), indexed_calls(100_000)
    for method in small:
        few, many = interleave(small[method], large[method], calls=500)
        yield Row(
            f"`PathIndex.{method}`, cost at 100,000 leaves over 1,000",
            median_ratio(many, few),
            detail=f"{duration(many)} against {duration(few)}",
            at_most=2,
        )


def rows():
    yield from against_optax()
    yield from index_growth()
