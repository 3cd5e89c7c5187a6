"""Gradient descent that reads its step size from the loss."""

from graftax._core.factory.arguments import NonNegative, Rate, Real
from graftax._core.factory.recipe import recipe
from graftax._core.types import GradientTransformation
from graftax.combinators._chain import chain
from graftax.optimizers._sgd import sgd
from graftax.transforms._polyak import scale_by_polyak


@recipe
def polyak_sgd(
    max_learning_rate: NonNegative = 1.0,
    scaling: Rate = 1.0,
    f_min: Real = 0.0,
    eps: NonNegative = 0.0,
    variant: str = "sps",
) -> GradientTransformation:
    """`scale_by_polyak` on `-scaling * g`. `update` needs the loss, as the keyword `value`.

    `scaling` is a number or a schedule. As it comes first, it is part of the norm: a step that
    `max_learning_rate` does not cap is `-g * (value - f_min) / (scaling * |g|^2)`.

    Examples:
        >>> tx, p = gx.polyak_sgd(), jnp.array([3.0])
        >>> tx.update(2 * p, tx.init(p), value=9.0)[0]
        Array([-1.5], dtype=float32)
    """
    return chain(sgd(scaling), scale_by_polyak(f_min, max_learning_rate, eps, variant))
