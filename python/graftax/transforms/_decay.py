"""Weight decay."""

from typing import NamedTuple

from jax import Array

from graftax._core.factory.arguments import Rate
from graftax._core.factory.link import member
from graftax._core.factory.masks import restrict
from graftax._core.factory.recipe import recipe
from graftax._core.factory.stateless import of_updates_and_params
from graftax._core.kernel.leafwise import leafwise
from graftax._core.numerics import safe_increment
from graftax._core.state.fill import zero_count
from graftax._core.state.slots import Count, declare
from graftax._core.types import Counter, GradientTransformation, MaskOrFn, Params, Schedule, Updates


@declare(count=Count(schedule=True))
class WeightDecaySchedule(NamedTuple):
    """The step at which the next update reads its schedule of weight decay."""

    count: Counter


@leafwise(cheap=True)
def _decay(g: Array, p: Array, *, rate: Array | None) -> Array:
    return g if rate is None else g + rate * p


def _scheduled(schedule: Schedule) -> GradientTransformation:
    def init(params: Params) -> WeightDecaySchedule:
        return WeightDecaySchedule(zero_count())

    def update(
        updates: Updates, state: WeightDecaySchedule, params: Params
    ) -> tuple[Updates, WeightDecaySchedule]:
        updates = _decay(updates, params, rate=schedule(state.count))
        return updates, WeightDecaySchedule(safe_increment(state.count))

    return GradientTransformation(init, update)


@recipe
def add_decayed_weights(weight_decay: Rate = 0.0, mask: MaskOrFn = None) -> GradientTransformation:
    """Add `weight_decay * params` to the updates.

    Before an adaptive rescaling this is L2 regularization, and after it decoupled weight decay.

    Args:
        weight_decay: A number or a schedule.
        mask: Which parameters decay, as for `masked`. By default, all.

    Examples:
        >>> gx.add_decayed_weights(0.5).update(jnp.zeros(1), gx.EmptyState(), jnp.ones(1))[0]
        Array([0.5], dtype=float32)
    """
    if mask is not None:
        return restrict("the mask", member(add_decayed_weights(weight_decay), "decay"), mask)
    if callable(weight_decay):
        return _scheduled(weight_decay)
    # XLA would read every parameter to multiply it by zero.
    is_off = isinstance(weight_decay, int | float) and weight_decay == 0
    return of_updates_and_params(_decay, rate=None if is_off else weight_decay)
