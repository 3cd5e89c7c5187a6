"""One of two processes, with four devices each, that save a run and follow the guide's recipe."""

import pathlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import graftax as gx

TX = optax.adam(0.1)


def grow(p):
    return {"embed": jnp.concatenate([p["embed"], p["embed"][::2]])}


if __name__ == "__main__":
    address, rank, folder = sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=2,
        process_id=rank,
        local_device_ids=[0, 1, 2, 3],
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    params = {"embed": jax.device_put(np.arange(32, dtype=np.float32).reshape(16, 2), rows)}
    _, state = jax.jit(TX.update)(params, gx.init_sharded(TX, params))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "source", {"params": params, "opt_state": state})

    guide = (pathlib.Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
    scope = {"jax": jax, "ocp": ocp, "gx": gx}
    exec(re.search(r"^def graft_on_mesh.*?(?=^```)", guide, re.DOTALL | re.MULTILINE)[0], scope)
    shapes = {"embed": jax.ShapeDtypeStruct((16, 2), jnp.float32, sharding=rows)}
    scope["graft_on_mesh"](folder / "source", folder / "together", TX, shapes, grow)
    jax.distributed.shutdown()
