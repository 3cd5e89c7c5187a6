"""The expectation of a function under noise, with derivatives that need none of its own."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from graftax._core.align import leaf_paths, structure_of
from graftax._core.errors import first_few
from graftax._core.factory.arguments import Positive, Size, check
from graftax._core.numerics import common_dtype, is_trainable, wide_dtype, widen
from graftax._core.types import PyTree
from graftax.perturbations._noise import Gumbel, Noise

_GUMBEL = Gumbel()


def _floating_leaves(x: PyTree) -> list[Array]:
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(x)]
    if not all(map(is_trainable, leaves)):
        named = zip(leaf_paths(x), leaves, strict=True)
        odd = [repr(path or "(the root)") for path, leaf in named if not is_trainable(leaf)]
        raise ValueError(
            f"make_perturbed_fun: noise cannot be added at {first_few(odd)}, which is not "
            "floating. Convert it with .astype(float), or let the function close over it."
        )
    return leaves


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _perturb(key: Array, leaf: Array, sigma: ArrayLike, noise: Noise) -> tuple[Array, Array]:
    """A constant sample around `leaf`, and its log-density as a function of `leaf` and `sigma`."""
    x = widen(leaf)
    scale = jnp.asarray(sigma, x.dtype)
    offset = lax.stop_gradient(scale * noise.sample(key, x.shape, x.dtype))
    # This is `sample - x`, without the rounding that would swallow the noise on a large x.
    distance = offset + (lax.stop_gradient(_finite(x)) - _finite(x))
    volume = jnp.sum(jnp.broadcast_to(jnp.log(scale), x.shape))
    log_density = jnp.sum(noise.log_prob(distance / scale)) - volume
    return lax.stop_gradient(x + offset).astype(leaf.dtype), log_density


def make_perturbed_fun(
    fun: Callable[[PyTree], PyTree],
    num_samples: Size = 1000,
    sigma: Positive = 0.1,
    noise: Noise = _GUMBEL,
    use_baseline: bool = True,
) -> Callable[[Array, PyTree], PyTree]:
    """Smooth `fun` into a Monte Carlo estimate of `E[fun(x + sigma * Z)]`.

    Derivatives of every order are unbiased estimates that use only the values of `fun`, so it may
    be piecewise constant, like a sort or an argmax.

    Args:
        fun: A function from a tree of floating arrays to a tree of arrays. It is vmapped.
        num_samples: How many draws of `Z` are averaged.
        sigma: The scale of the noise. A larger one smooths more.
        noise: The distribution of `Z`: any object with the methods of `Gumbel`.
        use_baseline: Subtract `fun(x)` inside the derivatives, which lowers their variance.

    Returns:
        `perturbed(key, x)`, whose result has the structure of `fun(x)` and is floating.

    Reference:
        Berthet et al., 2020, "Learning with differentiable perturbed optimizers". Foerster et al.,
        2018, "DiCE: the infinitely differentiable Monte Carlo estimator".

    Examples:
        >>> step = gx.perturbations.make_perturbed_fun(
        ...     lambda x: x > 0, 10_000, sigma=1.0, noise=gx.perturbations.Normal()
        ... )
        >>> value, slope = jax.value_and_grad(step, argnums=1)(jax.random.key(0), 0.0)
        >>> round(float(value), 1), round(float(slope), 1)
        (0.5, 0.4)
    """
    check(Size, "make_perturbed_fun", num_samples=num_samples)
    check(Positive, "make_perturbed_fun", sigma=sigma)

    def perturbed(key: Array, x: PyTree) -> PyTree:
        leaves, structure = _floating_leaves(x), structure_of(x)
        centre = fun(lax.stop_gradient(x)) if use_baseline else None

        def draw(key: Array) -> tuple[PyTree, Array]:
            keys = jax.random.split(key, len(leaves))
            draws = [_perturb(k, leaf, sigma, noise) for k, leaf in zip(keys, leaves, strict=True)]
            log_density = sum((density for _, density in draws), jnp.asarray(0.0))
            # Its value is 1, and its derivatives are the density's, divided by the density.
            ratio = jnp.exp(log_density - lax.stop_gradient(log_density))
            return fun(structure.unflatten(sample for sample, _ in draws)), ratio

        outputs, ratios = jax.vmap(draw)(jax.random.split(key, int(num_samples)))

        def average(values: Array, baseline: ArrayLike = 0) -> Array:
            dtype = common_dtype([values, *leaves])
            wide = wide_dtype(dtype)
            ratio = jnp.expand_dims(ratios, range(1, values.ndim)).astype(wide)
            control = (1 - ratio) * _finite(jnp.asarray(baseline, wide))[None]
            return jnp.mean(ratio * values.astype(wide) + control, 0).astype(dtype)

        return jax.tree.map(average, outputs, *([centre] if use_baseline else []))

    return perturbed
