"""Surgery on a Flax NNX optimizer, in place."""

from typing import Any

import jax

from graftax._core.align import leaf_paths
from graftax._core.extras import require
from graftax._core.state.fill import quietly
from graftax._core.types import GradientTransformation, Params
from graftax.surgery import Plan, plan_migration
from graftax.surgery._edits import Edit
from graftax.surgery._recover import recover_params


def migrate_nnx(
    optimizer: Any,
    model: Any,
    *edits: Edit,
    tx: GradientTransformation | None = None,
    old_params: Params = None,
    strict: bool = True,
) -> Plan:
    """Update an `nnx.Optimizer` in place after its model changed. If that fails, it is untouched.

    Args:
        optimizer: The optimizer.
        model: The changed model.
        *edits: How the parameters changed, as for `gx.migrate`.
        tx: The transformation that goes on, if it is not the optimizer's own.
        old_params: The old parameters or their shapes. They are read from the state where it
            tells them, which a factored state does not after a change of shape.
        strict: As for `gx.migrate`.

    Returns:
        The plan that was carried out.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> optimizer = nnx.Optimizer(model, gx.adam(1e-3), wrt=nnx.Param)
        >>> model.layers[0] = nnx.Linear(2, 5, rngs=nnx.Rngs(0))
        >>> gx.interop.migrate_nnx(optimizer, model, gx.surgery.Resize("layers/0")).resized[:2]
        ('0/mu/layers/0/bias', '0/mu/layers/0/kernel')
    """
    nnx = require("flax.nnx", extra="flax", needed_by="migrate_nnx")
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"migrate_nnx needs an nnx.Optimizer, not a {type(optimizer).__name__}. For a bare "
            "state, use gx.migrate."
        )
    state, params = optimizer.opt_state, nnx.state(model, optimizer.wrt)
    new_tx = optimizer.tx if tx is None else tx
    if old_params is None:
        old_params, edits = recover_params(state, params, edits)
    plan = plan_migration(
        new_tx, state, old_params, params, *edits, old_tx=optimizer.tx, strict=strict
    )
    new_state = plan.apply(state)
    # NNX itself says which variables, with which metadata, go around the arrays.
    with quietly():
        like = nnx.eval_shape(lambda m: nnx.Optimizer(m, new_tx, wrt=optimizer.wrt), model)
    arrays = dict(zip(leaf_paths(new_state), jax.tree.leaves(new_state), strict=True))
    leaves = [arrays[path] for path in leaf_paths(like.opt_state)]
    optimizer.opt_state = nnx.data(jax.tree.unflatten(jax.tree.structure(like.opt_state), leaves))
    optimizer.tx = new_tx
    return plan
