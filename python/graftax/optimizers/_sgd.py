"""Stochastic gradient descent, and its variants that keep at most a momentum."""

from typing import Any

from graftax._core.factory.arguments import Dtype, Fraction, NonNegative, Rate, Real
from graftax._core.factory.recipe import recipe
from graftax._core.factory.stateless import identity
from graftax._core.types import GradientTransformation, MaskOrFn
from graftax.combinators._chain import chain
from graftax.combinators._partition import masked
from graftax.transforms._decay import add_decayed_weights
from graftax.transforms._layerwise import scale_by_trust_ratio
from graftax.transforms._momentum import trace
from graftax.transforms._noise import add_noise
from graftax.transforms._scale import scale_by_learning_rate


@recipe
def sgd(
    learning_rate: Rate,
    momentum: Fraction | None = None,
    nesterov: bool = False,
    accumulator_dtype: Dtype = None,
) -> GradientTransformation:
    """Stochastic gradient descent: step by `-learning_rate * g`.

    Args:
        learning_rate: A number or a schedule.
        momentum: If given, `g` is replaced by its `trace` with this decay.
        nesterov: Use Nesterov's momentum.
        accumulator_dtype: The momentum's dtype. By default, the parameter's.

    Examples:
        >>> tx, p = gx.sgd(0.25), jnp.array([1.0])
        >>> updates, state = tx.update(2 * p, tx.init(p))
        >>> gx.apply_updates(p, updates)
        Array([0.5], dtype=float32)
    """
    return chain(
        identity() if momentum is None else trace(momentum, nesterov, accumulator_dtype),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def noisy_sgd(
    learning_rate: Rate,
    eta: NonNegative = 0.01,
    gamma: Real = 0.55,
    key: Any = None,
    *,
    seed: int | None = None,
) -> GradientTransformation:
    """Gradient descent on gradients with fading Gaussian noise. See `add_noise`.

    Examples:
        >>> tx, g = gx.noisy_sgd(0.5, eta=1.0, key=0), jnp.zeros(10_000)
        >>> round(float(tx.update(g, tx.init(g))[0].std()), 1)
        0.5
    """
    return chain(add_noise(eta, gamma, key, seed=seed), scale_by_learning_rate(learning_rate))


@recipe
def lars(
    learning_rate: Rate,
    weight_decay: Rate = 0.0,
    weight_decay_mask: MaskOrFn = True,
    trust_coefficient: NonNegative = 0.001,
    eps: NonNegative = 0.0,
    trust_ratio_mask: MaskOrFn = True,
    momentum: Fraction = 0.9,
    nesterov: bool = False,
    *,
    accumulator_dtype: Dtype = None,
) -> GradientTransformation:
    """Momentum SGD whose step, for each leaf, is in proportion to the parameter's norm.

    Args:
        learning_rate: A number or a schedule.
        weight_decay: The strength of L2 regularization.
        weight_decay_mask: Which parameters it applies to.
        trust_coefficient: See `scale_by_trust_ratio`.
        eps: See `scale_by_trust_ratio`.
        trust_ratio_mask: Which leaves are rescaled.
        momentum: The decay of the `trace` of the steps.
        nesterov: Use Nesterov's momentum.
        accumulator_dtype: The momentum's dtype. By default, the parameter's.

    Reference:
        You et al., 2017, "Large batch training of convolutional networks".

    Examples:
        >>> tx, p = gx.lars(1.0, trust_coefficient=0.5), jnp.array([3.0, 4.0])
        >>> tx.update(jnp.array([0.0, 8.0]), tx.init(p), p)[0]
        Array([ 0. , -2.5], dtype=float32)
    """
    trust_ratio = scale_by_trust_ratio(trust_coefficient=trust_coefficient, eps=eps)
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        masked(trust_ratio, trust_ratio_mask),
        scale_by_learning_rate(learning_rate),
        trace(momentum, nesterov, accumulator_dtype),
    )
