"""What happens once per step, around the outermost `update`.

A leaf that cannot be trained travels through the links as boolean zeros. No real gradient has
that dtype, so `leafwise` knows to skip it, and a foreign link can still do arithmetic on it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graftax._core.align import Columns, shape_of
from graftax._core.link import Link
from graftax._core.numerics import is_inert, is_trainable
from graftax._core.types import OptState, Params, Updates

_FLOAT16 = np.dtype(np.float16)


def guarded_update(
    link: Link, updates: Updates, state: OptState, params: Params, extra_args: dict[str, Any]
) -> tuple[Updates, OptState]:
    """Run `link`, give untrainable leaves a zero update, and check the result against `params`.

    The result is checked, and not the input, because a link may take per-example gradients.
    """
    given = Columns("updates", updates)
    try:
        weights = given.structure.flatten_up_to(params)
    except (ValueError, TypeError):
        weights = [None] * len(given.leaves)
    inert = [
        i
        for i, (g, p) in enumerate(zip(given.leaves, weights, strict=True))
        if g is not None and (is_inert(g) or not (p is None or is_trainable(p)))
    ]
    if inert:
        marked = list(given.leaves)
        for i in inert:
            marked[i] = np.zeros(np.shape(marked[i]), bool)
        updates = given.tree(marked)

    updates, state = link(updates, state, params, extra_args)

    result = Columns("updates", updates)
    # Ahead of `lookahead` in a foreign chain, params are a pair and the updates not yet.
    if params is not None and type(params).__name__ != "LookaheadParams":
        for i, (u, p) in enumerate(zip(result.leaves, result.of("params", params), strict=True)):
            if u is not None and p is not None and shape_of(u) != shape_of(p):
                raise result.mismatch(i, "params", p)
    # Links pass float16 leaves on in float32, where a small rate cannot flush them to zero.
    halves = [i for i, p in enumerate(weights) if _is_half(p) and _is_half(given.leaves[i])]
    if (inert or halves) and result.structure == given.structure:
        for i in halves:
            result.leaves[i] = jax.tree.map(lambda u: u.astype(_FLOAT16), result.leaves[i])
        for i in inert:
            result.leaves[i] = _zero_update(result.leaves[i], weights[i])
        updates = result.tree(result.leaves)
    return updates, state


def _is_half(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) is _FLOAT16


def _zero_update(update: Any, param: Any) -> jax.Array:
    dtype = getattr(param, "dtype", bool)
    return jnp.zeros(np.shape(update), dtype if jnp.issubdtype(dtype, jnp.number) else bool)
