"""Rescalings that keep Adam's state class: AdaMax, Yogi and RAdam."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from graftax._core.factory.arguments import Decay, Dtype, Epsilon, Fraction, NonNegative, Rule
from graftax._core.factory.recipe import recipe
from graftax._core.factory.variants import variant
from graftax._core.kernel.leafwise import leafwise
from graftax._core.numerics import Ema, abs_sq, divide, root, sqrt
from graftax._core.state.age import by_age
from graftax._core.state.slots import Slot
from graftax._core.types import GradientTransformation
from graftax.transforms._adam import AgedScaleByAdamState, ScaleByAdamState, from_moments

# Below 4, the rectifier would take the root of a negative number.
Threshold: TypeAlias = Annotated[ArrayLike, Rule("at least 4", lambda x: x >= 4)]


@leafwise("update, mu, nu")
def _adamax(
    g: Array, mu: Array, nu: Array, born: Sequence[Array] | None, *, b1: Ema, b2: Ema, eps: Array
) -> tuple[Array, Array, Array]:
    mu, nu = b1(mu, g), jnp.maximum(b2.decay * nu.real, jnp.abs(g) + eps)
    return divide(b1.since(born).debias(mu), nu), mu, nu


@variant("adamax", mu=Slot(degree=1, debiased_by="b1"), nu=Slot(degree=1, signed=False))
@recipe
def scale_by_adamax(
    b1: Decay = 0.9,
    b2: Fraction = 0.999,
    eps: NonNegative = 1e-8,
    *,
    mu_dtype: Dtype = None,
    nu_dtype: Dtype = None,
    track_age: bool = False,
) -> GradientTransformation:
    """Return `m / u`, for Adam's `m` and the decaying maximum `u = max(b2 * u, |g| + eps)`.

    The state keeps `u` as `nu`. The keyword arguments are `scale_by_adam`'s.

    Reference:
        Kingma and Ba, 2015, "Adam: a method for stochastic optimization", section 7.1.

    Examples:
        >>> tx, g = gx.scale_by_adamax(), jnp.array([-30.0, 0.02])
        >>> tx.update(g, tx.init(g))[0].round(3)
        Array([-1.,  1.], dtype=float32)
    """
    cls = AgedScaleByAdamState if track_age else ScaleByAdamState
    return from_moments(_adamax, cls, b1, b2, mu_dtype, nu_dtype, eps=eps)


@leafwise("update, mu, nu")
def _yogi(
    g: Array,
    mu: Array,
    nu: Array,
    born: Sequence[Array] | None,
    *,
    b1: Ema,
    b2: Ema,
    eps: Array,
    eps_root: Array,
) -> tuple[Array, Array, Array]:
    b1, b2 = b1.since(born), b2.since(born)
    square = abs_sq(g).real
    mu, nu = b1(mu, g), nu.real + b2.rest * jnp.sign(square - nu.real) * square
    m = b1.debias(mu)
    return divide(m, root(b2.debias(nu) + eps_root, m, b2.rest) + eps), mu, nu


@recipe
def scale_by_yogi(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: Epsilon = 1e-3,
    eps_root: NonNegative = 0.0,
    initial_accumulator_value: NonNegative = 1e-6,
    *,
    mu_dtype: Dtype = None,
    nu_dtype: Dtype = None,
    track_age: bool = False,
) -> GradientTransformation:
    """`scale_by_adam`, but `v` moves towards `|g|^2` by `(1 - b2) * |g|^2`, however far it is.

    `v` starts at `initial_accumulator_value`.

    Reference:
        Zaheer et al., 2018, "Adaptive methods for nonconvex optimization".

    Examples:
        >>> tx, g = gx.scale_by_yogi(b2=0.75, initial_accumulator_value=10.0), jnp.array([2.0])
        >>> tx.update(g, tx.init(g))[1].nu
        Array([9.], dtype=float32)
    """
    cls = AgedScaleByAdamState if track_age else ScaleByAdamState
    options = {"first_nu": initial_accumulator_value, "eps": eps, "eps_root": eps_root}
    return from_moments(_yogi, cls, b1, b2, mu_dtype, nu_dtype, **options)


def _langevin(y: Array) -> Array:
    """`coth(y) - 1 / y`, to double precision for `y` up to 0.1."""
    s = y * y
    return y * (1 / 3 - s * (1 / 45 - s * (2 / 945 - s * (1 / 4725 - s * 2 / 93555))))


def _length(b2: Ema, age: Array) -> Array:
    """The paper's `rho`: how many values a plain mean needs to be as steady as the average."""
    t = age.astype(b2.rest.dtype)
    # At b2 = 0 the logarithm would be infinite, and its slope too.
    rate = -jnp.log1p(-jnp.minimum(b2.rest, 1 - jnp.finfo(t.dtype).epsneg))
    x = t * rate
    late = 2 / b2.rest - 1 + 2 * t * jnp.exp(-x) / jnp.expm1(-x)
    # Early on, those terms are huge and nearly equal. This is the same value, without them.
    half = jnp.minimum(x, 0.2) / 2
    early = t * (1 - _langevin(half)) + _langevin(half / t)
    return jnp.where(x < 0.2, early, late)


@leafwise("update, mu, nu")
def _radam(
    g: Array,
    mu: Array,
    nu: Array,
    born: Sequence[Array] | None,
    *,
    b1: Ema,
    b2: Ema,
    eps: Array,
    eps_root: Array,
    threshold: Array,
    nesterov: bool,
) -> tuple[Array, Array, Array]:
    def rectifier(age: Array) -> Array:
        """The paper's `r`, or -1 while it does not apply."""
        rho, limit = _length(b2, age), 2 / b2.rest - 1
        square = divide((rho - 4) * (rho - 2) * limit, (limit - 4) * (limit - 2) * rho)
        return jnp.where(rho >= threshold, sqrt(jnp.maximum(square, 0)), -1)

    assert b2.steps is not None
    r = by_age(rectifier, b2.steps, born, g)
    first, second = b1.since(born), b2.since(born)
    mu, nu = b1(mu, g), b2(nu, abs_sq(g))
    direction = first.look_ahead(mu, g) if nesterov else first.debias(mu)
    adapted = divide(r * direction, root(second.debias(nu) + eps_root, direction, b2.rest) + eps)
    return jnp.where(r < 0, direction, adapted), mu, nu


@recipe
def scale_by_radam(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: Epsilon = 1e-8,
    eps_root: NonNegative = 0.0,
    threshold: Threshold = 5.0,
    *,
    nesterov: bool = False,
    mu_dtype: Dtype = None,
    nu_dtype: Dtype = None,
    track_age: bool = False,
) -> GradientTransformation:
    """`scale_by_adam`, times a factor that rises to 1 as `v` becomes reliable.

    While `v` is worth fewer than `threshold` gradients, the result is `m` alone.

    Reference:
        Liu et al., 2020, "On the variance of the adaptive learning rate and beyond".

    Examples:
        >>> tx, g = gx.scale_by_radam(b1=0.5), jnp.array([30.0])
        >>> tx.update(g, tx.init(g))[0]
        Array([30.], dtype=float32)
    """
    cls = AgedScaleByAdamState if track_age else ScaleByAdamState
    options = {"eps": eps, "eps_root": eps_root, "threshold": threshold, "nesterov": nesterov}
    return from_moments(_radam, cls, b1, b2, mu_dtype, nu_dtype, **options)
