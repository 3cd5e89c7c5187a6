"""How 8 devices share Muon's and Shampoo's matrices. They are simulated, so this counts work.

It runs in a process of its own, as the number of devices is fixed when JAX starts.
"""

import json
import os
import subprocess
import sys

import jax
import numpy as np

import graftax as gx
from harness import Row
from workloads import step_function

DEVICES = 8


def compiled(tx, params, mesh=None):
    state, layout = jax.eval_shape(tx.init, params), None
    if mesh:
        whole = jax.NamedSharding(mesh, jax.P())
        params = [p.update(sharding=whole) for p in params]
        layout = [whole] * len(params), gx.state_shardings(tx, params, shard_over="data")
        state = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, layout[1])
    step = jax.jit(step_function(gx, tx), out_shardings=layout)
    return step.lower(params, state, params).compile()


def shares():
    """One device's FLOPs on the mesh, in eighths of what it needs alone."""
    matrix, found = jax.ShapeDtypeStruct((512, 2048), np.float32), {}
    for name in "muon", "shampoo", "soap":
        tx = getattr(gx.contrib, name)(1e-3)
        # XLA counts a loop's body once, so neither program may loop over matrices.
        alone = DEVICES * compiled(tx, [matrix]).cost_analysis()["flops"]
        mesh = jax.make_mesh((DEVICES,), ("data",), (jax.sharding.AxisType.Auto,))
        each = compiled(tx, [matrix] * DEVICES, mesh).cost_analysis()["flops"]
        found[name] = DEVICES * each / alone
    return found


def rows():
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICES)}
    text = subprocess.check_output([sys.executable, __file__], env=env, text=True)
    for name, share in json.loads(text).items():
        work = f"{name}, 8 matrices, `shard_over` 8 devices: FLOPs on each"
        yield Row(work, share, "/8", at_most=1.25)


if __name__ == "__main__":
    print(json.dumps(shares()))
