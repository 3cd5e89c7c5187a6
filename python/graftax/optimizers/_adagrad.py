"""AdaGrad and its descendants."""

from graftax._core.factory.arguments import Dtype, Fraction, NonNegative, Positive, Rate
from graftax._core.factory.recipe import recipe
from graftax._core.types import GradientTransformation, MaskOrFn
from graftax.combinators._chain import chain
from graftax.transforms._adagrad import scale_by_adadelta, scale_by_rss
from graftax.transforms._decay import add_decayed_weights
from graftax.transforms._scale import scale_by_learning_rate
from graftax.transforms._sm3 import scale_by_sm3


@recipe
def adagrad(
    learning_rate: Rate,
    initial_accumulator_value: NonNegative = 0.1,
    eps: NonNegative = 1e-7,
    *,
    accumulator_dtype: Dtype = None,
) -> GradientTransformation:
    """Step by `-learning_rate * g / sqrt(s + eps)`, where `s` sums `|g|^2`. See `scale_by_rss`.

    Examples:
        >>> tx, g = gx.adagrad(0.5, 12.0), jnp.array([2.0])
        >>> tx.update(g, tx.init(g))[0]
        Array([-0.25], dtype=float32)
    """
    rescale = scale_by_rss(initial_accumulator_value, eps, accumulator_dtype=accumulator_dtype)
    return chain(rescale, scale_by_learning_rate(learning_rate))


@recipe
def adadelta(
    learning_rate: Rate | None = None,
    rho: Fraction = 0.9,
    eps: Positive = 1e-6,
    weight_decay: Rate = 0.0,
    weight_decay_mask: MaskOrFn = None,
    *,
    accumulator_dtype: Dtype = None,
) -> GradientTransformation:
    """Steps whose size follows that of the earlier steps. See `scale_by_adadelta`.

    Args:
        learning_rate: A number or a schedule; the paper has 1. With None the result points uphill,
            for a later link to scale.
        rho: The decay of the averages.
        eps: Sets the size of the first steps.
        weight_decay: The strength of L2 regularization.
        weight_decay_mask: Which parameters it applies to.
        accumulator_dtype: The dtype of the averages. By default, the parameter's.

    Examples:
        >>> tx, g = gx.adadelta(1.0, rho=0.25, eps=1.0), jnp.array([2.0])
        >>> tx.update(g, tx.init(g), g)[0]
        Array([-1.], dtype=float32)
    """
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_adadelta(rho, eps, accumulator_dtype=accumulator_dtype),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def sm3(
    learning_rate: Rate,
    momentum: Fraction = 0.9,
    eps: NonNegative = 1e-8,
    *,
    accumulator_dtype: Dtype = None,
) -> GradientTransformation:
    """AdaGrad with momentum, and one accumulator for each row and column. See `scale_by_sm3`.

    Examples:
        >>> tx, g = gx.sm3(1.0, momentum=0.5), jnp.array([[-4.0, 2.0]])
        >>> tx.update(g, tx.init(g))[0]
        Array([[ 0.5, -0.5]], dtype=float32)
    """
    rescale = scale_by_sm3(momentum, eps=eps, accumulator_dtype=accumulator_dtype)
    return chain(rescale, scale_by_learning_rate(learning_rate))
