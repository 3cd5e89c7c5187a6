"""A step of `lazy` on 4,096 rows of a table, against a dense step on all of it."""

import jax.numpy as jnp
import numpy as np
import optax

import graftax
from harness import Row, duration, interleave, median_ratio, speedup
from workloads import Stepper, layers


def lazy_stepper(table):
    rng = np.random.default_rng(0)
    indices = jnp.asarray(rng.integers(0, len(table["layer_0"]), 4096, np.int32))
    grads = {"layer_0": graftax.Rows(indices, table["layer_0"][:4096])}
    return Stepper(graftax, graftax.lazy(graftax.adam(1e-3)), table, grads)


def rows():
    table = layers(1, (1_000_000, 32))
    dense, ours = Stepper(optax, optax.adam(1e-3), table), lazy_stepper(table)
    work = "lazy(adam), 4,096 rows of 1,000,000 x 32"
    yield speedup(work, optax=dense, graftax=ours, at_least=20, calls=5)
    yield Row(f"{work}: temporaries", ours.temporaries(), "%", at_most=5)
    small, large = interleave(ours, lazy_stepper(layers(1, (4_000_000, 32))), calls=20)
    detail = f"{duration(small)}, then {duration(large)}"
    yield Row(
        "lazy(adam), cost of 4x the table", median_ratio(large, small), "x", detail, None, 1.5
    )
