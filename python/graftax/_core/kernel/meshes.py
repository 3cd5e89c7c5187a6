"""Run matrix algebra on arrays that are sharded over an Explicit mesh.

There, a product over a sharded axis, a reshape and a factorization each demand the sharding of
their result. Only the last result's matters to an optimizer, so the compiler picks the others.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from graftax._core.types import PyTree


def auto_sharded(function: Callable[..., PyTree], *args: PyTree, like: PyTree = None) -> PyTree:
    """Return `function(*args)`, sharded as `like` is, or replicated if that is None."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)

    def sharding(x: Any) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec() if x is None else jax.typeof(x).sharding.spec)

    wanted = sharding(None) if like is None else jax.tree.map(sharding, like)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=wanted)(*args)
