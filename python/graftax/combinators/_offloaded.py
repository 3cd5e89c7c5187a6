"""Keep a state's slots in the host's memory between steps."""

import functools
from typing import Any

import jax
import numpy as np

from graftax._core.factory.link import member
from graftax._core.factory.recipe import recipe
from graftax._core.state.components import components, kinds_of_leaves
from graftax._core.state.slots import Slot
from graftax._core.types import GradientTransformation, OptState, Params, Updates
from graftax._storage.packing import PackedState
from graftax.combinators._starting import converted_start


@recipe
def offloaded(tx: GradientTransformation) -> GradientTransformation:
    """Keep the slots of `tx` in pinned host memory, and bring each to the device for its update.

    The numbers and the state's structure are those of `tx`. Counts and hyperparameters stay on the
    device. Under `jit`, each array has a transfer of its own in each direction, which the compiler
    places beside that leaf's update. Put wrappers such as `store_state` and `MultiSteps` inside.

    Examples:
        >>> state = gx.offloaded(gx.scale_by_adam()).init(jnp.ones(2))
        >>> state.mu.sharding.memory_kind, state.count.sharding.memory_kind
        ('pinned_host', 'device')
    """
    inner = member(tx, "offloaded: tx")
    to_host = functools.partial(_moved, jax.memory.Space.Host)

    def init(params: Params) -> OptState:
        return converted_start(inner.init, to_host, params)

    def update(
        updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        state = _moved(jax.memory.Space.Device, state)
        updates, state = inner.update(updates, state, params, extra_args)
        return updates, to_host(state)

    return GradientTransformation(init, update)


def _moved(space: Any, state: OptState) -> OptState:
    """`state`, with its slots in that memory. An undeclared array counts if it is no scalar."""
    leaves, structure = jax.tree.flatten(state)
    kinds = kinds_of_leaves(state)
    parts = (part.state for part in components(jax.tree.unflatten(structure, range(len(leaves)))))
    stacks = {n for part in parts if type(part) is PackedState for n in part.stacks.values()}
    for n, leaf in enumerate(leaves):
        is_slot = isinstance(kinds[n], Slot) if n in kinds else np.ndim(leaf) > 0
        if (is_slot or n in stacks) and (source := jax.typeof(leaf).memory_space) is not space:
            # Without the source, a gradient would not find its way back.
            leaves[n] = jax.device_put(leaf, space, src=source)
    return jax.tree.unflatten(structure, leaves)
