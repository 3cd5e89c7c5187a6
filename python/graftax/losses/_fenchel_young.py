"""Losses made from a smooth maximum."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from graftax.losses._logs import weigh
from graftax.losses._operands import axes_of, check_spans, joint_shape, widened


def make_fenchel_young_loss(max_fun: Callable[..., Array]) -> Callable[..., Array]:
    """Make the loss `max_fun(scores) - <targets, scores>`, over the last axis.

    Its gradient is `grad(max_fun)(scores) - targets`. The term that depends on the targets alone
    is left out, so the least value need not be 0.

    Args:
        max_fun: A convex function from one vector of scores to a number.

    Returns:
        `loss(scores, targets, *args, **kwargs)`. Further arguments go to `max_fun` as they are.

    Reference:
        Blondel et al., 2020, "Learning with Fenchel-Young losses".

    Examples:
        >>> cross_entropy = gx.losses.make_fenchel_young_loss(jax.nn.logsumexp)
        >>> round(float(cross_entropy(jnp.zeros(2), jnp.array([1.0, 0.0]))), 4)
        0.6931
    """

    def fenchel_young_loss(
        scores: ArrayLike, targets: ArrayLike, *args: Any, **kwargs: Any
    ) -> Array:
        loss = "fenchel_young_loss"
        shape = joint_shape(loss, scores=scores, targets=targets)
        check_spans(loss, shape, axes_of(loss, -1, shape), scores=scores, targets=targets)
        dtype, (x, y) = widened(scores, targets)
        peak: Array = jnp.vectorize(lambda v: max_fun(v, *args, **kwargs), signature="(n)->()")(x)
        return (peak - jnp.sum(weigh(y, x), -1)).astype(dtype)

    return fenchel_young_loss
