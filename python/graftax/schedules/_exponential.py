"""Exponential decay, smooth or in stairs."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from graftax._core.factory.arguments import Real
from graftax._core.factory.recipe import recipe
from graftax._core.types import Schedule
from graftax.schedules._arguments import Factor, RealOrInfinite, Steps
from graftax.schedules._formula import Constant, Formula, formula
from graftax.schedules._polynomial import after_warmup
from graftax.schedules._steps import Position, plain, position


@recipe
def exponential_decay(
    init_value: Real,
    transition_steps: Steps,
    decay_rate: Factor,
    transition_begin: Steps = 0,
    staircase: bool = False,
    end_value: RealOrInfinite | None = None,
) -> Schedule:
    """Follow `init_value * decay_rate^((step - transition_begin) / transition_steps)`.

    Args:
        init_value: The value until `transition_begin`.
        transition_steps: The steps over which the value is multiplied by `decay_rate` once. 0 or
            less switches the decay off: the value stays `init_value`.
        decay_rate: Above 1, the value grows. 0 switches the decay off.
        transition_begin: The step at which the decay starts. A negative one counts as 0.
        staircase: Round the exponent down, so that the value changes in jumps.
        end_value: A floor if `decay_rate` is below 1, and otherwise a ceiling.

    Examples:
        >>> schedule = gx.schedules.exponential_decay(1.0, 2, 0.5, staircase=True)
        >>> schedule(jnp.arange(5)).tolist()
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    return _decay(init_value, transition_steps, decay_rate, transition_begin, staircase, end_value)


@recipe
def warmup_exponential_decay_schedule(
    init_value: Real,
    peak_value: Real,
    warmup_steps: Steps,
    transition_steps: Steps,
    decay_rate: Factor,
    transition_begin: Steps = 0,
    staircase: bool = False,
    end_value: RealOrInfinite | None = None,
) -> Schedule:
    """Warm up in a straight line from `init_value`, then decay from `peak_value`.

    The arguments after `warmup_steps` are those of `exponential_decay`. `transition_begin` counts
    from the end of the warm-up.

    Examples:
        >>> schedule = gx.schedules.warmup_exponential_decay_schedule(0.0, 1.0, 2, 1, 0.5)
        >>> schedule(jnp.arange(5)).tolist()
        [0.0, 0.5, 1.0, 0.5, 0.25]
    """
    decay = _decay(peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value)
    return after_warmup(init_value, peak_value, warmup_steps, decay)


def _decay(
    init: Any, steps: float, rate: Any, begin: float, staircase: bool, limit: Any
) -> Formula | Constant:
    if steps <= 0:
        return Constant(init)
    start = position(max(plain(begin), 0))
    exponent = formula(_whole_periods if staircase else _periods, start, position(steps))
    return formula(_exponential, init, rate, limit, exponent)


def _periods(step: Position, start: Position, period: Position) -> Array:
    return jnp.maximum((step - start).value, 0) / period.value


def _whole_periods(step: Position, start: Position, period: Position) -> Array:
    # A float quotient can land on the wrong side of a stair, so integers divide where they can.
    elapsed = step - start
    exact = jnp.maximum(elapsed.whole, 0) // jnp.maximum(period.whole, 1)
    rounded = jnp.floor(_periods(step, start, period))
    return jnp.where((elapsed.rest == 0) & (period.rest == 0), exact.astype(float), rounded)


def _exponential(
    step: Position, init: Array, rate: Array, limit: Array | None, exponent: Formula
) -> Array:
    periods = exponent.at(step)
    largest = jnp.finfo(periods.dtype).max
    # Growth saturates: infinity would give NaN times 0, and NaN gradients under a ceiling.
    overflows = jnp.isinf(rate**periods)
    value = init * jnp.where(overflows | (rate == 0), 1, rate) ** periods
    value = jnp.where(overflows, jnp.sign(init) * largest, jnp.clip(value, -largest, largest))
    if limit is not None:
        value = jnp.where(rate < 1, jnp.maximum(value, limit), jnp.minimum(value, limit))
    return jnp.where(rate == 0, init, value)
