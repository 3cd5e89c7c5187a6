"""Which step to try next, in a search for the strong Wolfe conditions. All of it is scalars.

The search lengthens its step until two steps bracket a good one, and then narrows the bracket by
interpolation (Nocedal and Wright, 2006, "Numerical Optimization", algorithms 3.5 and 3.6).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from graftax._core.kernel.control import choose
from graftax._core.numerics import divide, sqrt
from graftax.transforms._line import excess

# An interpolated step must keep this share of the bracket's width away from its ends.
_CUBIC_MARGIN, _QUADRATIC_MARGIN = 0.2, 0.1


class Point(NamedTuple):
    """A step, with the loss and its derivative there."""

    step: Array
    value: Array
    slope: Array


class Rules(NamedTuple):
    """The numeric arguments of `scale_by_zoom_linesearch`."""

    longest: Array
    tol: Array
    increase_factor: Array
    slope_rtol: Array
    curv_rtol: Array
    approx_dec_rtol: Array | None
    precision: Array


class Search(NamedTuple):
    """What is known after some trials.

    Attributes:
        tried: How many there were.
        last: The latest.
        errors: By how much it missed the conditions of decrease and of curvature.
        bracketed: Whether a good step lies between `low` and `high`.
        low: The bracket's end with the lower loss.
        high: Its other end.
        third: One more point, for a cubic.
        safe: The trial to fall back on: one that lowered the loss enough, or else step 0.
        done: Whether `last` is the result.
        stuck: Whether the bracket is too narrow to go on, and there is a trial to fall back on.
    """

    tried: Array
    last: Point
    errors: tuple[Array, Array]
    bracketed: Array
    low: Point
    high: Point
    third: Point
    safe: Point
    done: Array
    stuck: Array


def begin(origin: Point) -> Search:
    """The search before its first trial."""
    no, unknown = jnp.zeros_like(origin.value, bool), jnp.full_like(origin.value, jnp.inf)
    tried = jnp.zeros_like(origin.value, jnp.int32)
    return Search(tried, origin, (unknown, unknown), no, origin, origin, origin, origin, no, no)


@jax.jit
def propose(search: Search, guess: Array, rules: Rules) -> Array:
    """The next step to try. The first is `guess`."""
    longer = jnp.where(search.tried == 0, guess, rules.increase_factor * search.last.step)
    between = _interpolate(search.low, search.high, search.third)
    return jnp.where(search.bracketed, between, jnp.minimum(longer, rules.longest))


def _interpolate(low: Point, high: Point, third: Point) -> Array:
    """The minimum of a cubic or else of a parabola, if well inside the bracket, or its middle."""

    def bend(point: Point) -> Array:
        # With x measured from `low`, the loss is low.value + low.slope * x + bend(x) * x**2.
        x = point.step - low.step
        return divide(point.value - low.value - low.slope * x, x * x)

    width = high.step - low.step
    # A parabola's bend is constant, and a cubic's is a * x + b.
    a = divide(bend(high) - bend(third), high.step - third.step)
    b = bend(high) - a * width
    radicand = b * b - 3 * a * low.slope
    # Unlike the textbook's root, this one does not cancel as `a` vanishes.
    cubic = -divide(low.slope, b + sqrt(jnp.maximum(radicand, 0)))
    has_cubic = (third.step != low.step) & (third.step != high.step) & (radicand >= 0)
    parabola = -divide(low.slope, 2 * bend(high))

    def inside(x: Array, margin: float) -> Array:
        share = divide(x, width)
        return (share > margin) & (share < 1 - margin)

    offset = jnp.where(inside(parabola, _QUADRATIC_MARGIN), parabola, width / 2)
    result: Array = low.step + jnp.where(has_cubic & inside(cubic, _CUBIC_MARGIN), cubic, offset)
    return result


def _errors(origin: Point, new: Point, rules: Rules) -> tuple[Array, Array]:
    rise = new.value - origin.value
    decrease = rise - rules.slope_rtol * new.step * origin.slope
    if rules.approx_dec_rtol is not None:
        # Near a minimum, losses differ by their rounding alone, but slopes still tell.
        by_slope = new.slope - (2 * rules.slope_rtol - 1) * origin.slope
        nearby = rise - rules.approx_dec_rtol * jnp.abs(origin.value)
        decrease = jnp.minimum(decrease, jnp.maximum(by_slope, nearby))
    return excess(decrease), excess(jnp.abs(new.slope) - rules.curv_rtol * jnp.abs(origin.slope))


@jax.jit
def absorb(search: Search, origin: Point, new: Point, rules: Rules) -> tuple[Search, Array]:
    """The search after a trial at `new`, and whether that is the new one to fall back on."""
    decrease, curvature = errors = _errors(origin, new, rules)
    good = jnp.maximum(decrease, curvature) <= rules.tol
    is_safe = (decrease <= rules.tol) & (~search.bracketed | (new.value < search.safe.value))
    safe = choose(is_safe, new, search.safe)
    common = search._replace(tried=search.tried + 1, last=new, errors=errors, safe=safe)

    too_far = (decrease > 0) | ((new.value >= search.last.value) & (search.tried > 0))
    climbs = ~too_far & (new.slope >= 0)
    low, high = choose(climbs, (new, search.last), (search.last, new))
    bracketed = too_far | climbs
    done = good | (~bracketed & (new.step >= rules.longest))
    widened = common._replace(bracketed=bracketed, low=low, high=high, third=low, done=done)

    low, high = search.low, search.high
    worse = (decrease > 0) | (new.value >= low.value)
    beyond = ~worse & (new.slope * (high.step - low.step) >= 0)
    narrowed = common._replace(
        low=choose(worse, low, new),
        high=choose(worse, new, choose(beyond, low, high)),
        third=choose(worse | beyond, high, low),
        done=good,
        stuck=(jnp.abs(high.step - low.step) <= rules.precision) & (safe.step > 0),
    )
    return choose(search.bracketed, narrowed, widened), is_safe
