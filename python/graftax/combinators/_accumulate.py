"""Gather several gradients into one update."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graftax._core.align import Columns
from graftax._core.factory.arguments import Dtype, Size
from graftax._core.factory.boundary import fast_weights
from graftax._core.factory.link import member
from graftax._core.factory.recipe import recipe_for
from graftax._core.kernel.control import as_flag, choose, step_if
from graftax._core.kernel.leafwise import leafwise
from graftax._core.numerics import cast_like, common_dtype, is_inert, safe_increment, wide_dtype
from graftax._core.state.fill import full, slot_dtype, zero_count
from graftax._core.state.slots import Count, Global, Inner, Slot, declare
from graftax._core.types import (
    ArrayTree,
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    PyTree,
    Schedule,
    Updates,
)


@declare(
    mini_step=Global(learned=False),
    gradient_step=Count(schedule=True, inner=True),
    inner_opt_state=Inner(skips=True),
    acc_grads=Slot(degree=1, window="mini_step"),
    skip_state=Global(learned=False),
)
class MultiStepsState(NamedTuple):
    """The state of `MultiSteps`.

    Attributes:
        mini_step: How many gradients the open window holds.
        gradient_step: How many windows have closed.
        inner_opt_state: The optimizer's state.
        acc_grads: The mean or sum of the open window's gradients.
        skip_state: What `should_skip_update_fn` last reported.
    """

    mini_step: Array
    gradient_step: Array
    inner_opt_state: OptState
    acc_grads: Updates
    skip_state: PyTree = ()


class ShouldSkipUpdateFunction(Protocol):
    """Tells `MultiSteps` to leave a gradient out, as `skip_not_finite` does."""

    def __call__(
        self, updates: Updates, gradient_step: Array, params: Params | None
    ) -> tuple[Array, ArrayTree]:
        """Return whether to skip, and a report to keep as the state's `skip_state`."""


class MultiSteps:
    """Gather `k` gradients, and then run `opt` once on their mean. Other updates are zero.

    It acts like a batch `k` times as large. Schedules within `opt` count windows. Each window
    starts from zeros, so a NaN does not reach the next one.

    Args:
        opt: The optimizer. It gets the parameters and extra arguments of a window's last update.
        every_k_schedule: `k`, or a function from the number of closed windows to `k`.
        use_grad_mean: False passes the gradients' sum.
        should_skip_update_fn: Picks gradients to leave out. They do not count towards `k`.
        accumulator_dtype: The dtype to gather in. With None, the parameter's.

    Examples:
        >>> tx = gx.MultiSteps(gx.sgd(1.0), 2)
        >>> first, state = tx.update(jnp.array(1.0), tx.init(jnp.array(0.0)))
        >>> second, state = tx.update(jnp.array(3.0), state)
        >>> float(first), float(second), bool(tx.has_updated(state))
        (0.0, -2.0, True)
    """

    def __init__(
        self,
        opt: GradientTransformation,
        every_k_schedule: Size | Schedule,
        use_grad_mean: bool = True,
        should_skip_update_fn: ShouldSkipUpdateFunction | None = None,
        accumulator_dtype: Dtype = jnp.float32,
    ) -> None:
        self._opt = opt
        self._tx = _multi_steps(
            opt, every_k_schedule, use_grad_mean, should_skip_update_fn, accumulator_dtype
        )
        # Unlike bound methods, the recipe's functions are values, and combinators can see inside.
        for name, function in self._tx._asdict().items():
            if getattr(type(self), name) is getattr(MultiSteps, name):
                setattr(self, name, function)

    @property
    def inner_opt(self) -> GradientTransformation:
        """The optimizer that runs once a window."""
        return self._opt

    def init(self, params: Params) -> MultiStepsState:
        """The state before the first gradient."""
        state: MultiStepsState = self._tx.init(params)
        return state

    def update(
        self, updates: Updates, state: MultiStepsState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, MultiStepsState]:
        """Add a gradient to the window. Return zeros, or `opt`'s updates if that closes it."""
        return self._tx.update(updates, state, params, **extra_args)

    def has_updated(self, state: MultiStepsState) -> Array:
        """Whether a window has closed, and no gradient has been gathered since."""
        return jnp.logical_and(state.mini_step == 0, state.gradient_step > 0)

    def gradient_transformation(self) -> GradientTransformationExtraArgs:
        """The same `init` and `update`, as a pair."""
        return GradientTransformationExtraArgs(self.init, self.update)

    def __eq__(self, other: object) -> bool:
        # A subclass may hold more than these arguments.
        plain = type(self) is MultiSteps and type(other) is MultiSteps
        return self is other or (plain and vars(self)["_tx"] == vars(other)["_tx"])

    def __hash__(self) -> int:
        return hash(self._tx)

    def __repr__(self) -> str:
        return repr(self._tx)


@leafwise("acc_grads")
def _gather(g: Array, acc_grads: Array, *, size: Array | None, skip: Any) -> Array:
    new = acc_grads + (g if size is None else (g - acc_grads) / size)
    return new if skip is False else jnp.where(skip, acc_grads, new)


@recipe_for(MultiSteps)
def _multi_steps(
    opt: GradientTransformation,
    every_k_schedule: Size | Schedule,
    use_grad_mean: bool = True,
    should_skip_update_fn: ShouldSkipUpdateFunction | None = None,
    accumulator_dtype: Dtype = jnp.float32,
) -> GradientTransformation:
    inner = member(opt, "MultiSteps: opt")
    if not (should_skip_update_fn is None or callable(should_skip_update_fn)):
        raise TypeError(
            "MultiSteps: should_skip_update_fn must be a function, such as gx.skip_not_finite."
        )

    def accumulator(param: Any) -> Any:
        dtype = slot_dtype(param, accumulator_dtype)
        return full(param, 0, wide_dtype(dtype, np.complex64) if jnp.iscomplexobj(param) else dtype)

    def init(params: Params) -> MultiStepsState:
        weights = fast_weights(params)
        report: PyTree = ()
        if should_skip_update_fn is not None:
            report = should_skip_update_fn(full(weights), zero_count(), params)[1]
        return MultiStepsState(
            zero_count(),
            zero_count(),
            inner.init(params),
            jax.tree.map(accumulator, weights),
            jax.tree.map(jnp.array, report),
        )

    def update(
        updates: Updates, state: MultiStepsState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, MultiStepsState]:
        skip: Any = False
        report = state.skip_state
        if should_skip_update_fn is not None:
            skip, report = should_skip_update_fn(updates, state.gradient_step, params)
            skip = as_flag(skip, "MultiSteps: should_skip_update_fn")
        k = (
            every_k_schedule(state.gradient_step)
            if callable(every_k_schedule)
            else every_k_schedule
        )
        size = choose(skip, state.mini_step, safe_increment(state.mini_step))
        closes = jnp.logical_not(skip) & (size >= jnp.asarray(k).astype(jnp.int32))
        divisor = jnp.maximum(size, 1).astype(jnp.float32) if use_grad_mean else None
        given = Columns("updates", updates)
        so_far = map(
            _at_least_as_wide, given.of("the state's acc_grads", state.acc_grads), given.leaves
        )
        gathered = _gather(updates, given.tree(list(so_far)), size=divisor, skip=skip)

        def step(gathered: Updates, inner_state: OptState) -> tuple[Updates, OptState]:
            grads = map(_as_gradient, given.of("acc_grads", gathered), given.leaves)
            return inner.update(given.tree(list(grads)), inner_state, params, extra_args)

        updates, gathered, inner_state = step_if(closes, step, gathered, state.inner_opt_state)
        return updates, MultiStepsState(
            jnp.where(closes, 0, size),
            jnp.where(closes, safe_increment(state.gradient_step), state.gradient_step),
            inner_state,
            jax.tree.map(cast_like, gathered, state.acc_grads),
            report,
        )

    return GradientTransformation(init, update)


def _at_least_as_wide(gathered: Any, g: Any) -> Any:
    """The optimizer gets a window's result before it is rounded to the accumulator's dtype."""
    if g is None or not hasattr(gathered, "dtype"):
        return gathered
    return gathered.astype(common_dtype([gathered, g]))


def _as_gradient(gathered: Array, g: Any) -> Any:
    return g if g is None or is_inert(g) else gathered.astype(slot_dtype(g))
