"""Make a transformation from a declared state class, and a formula or an update for it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from graftax._core.factory.link import Expecting, own_link
from graftax._core.kernel.leafwise import Kernel
from graftax._core.numerics import safe_increment
from graftax._core.state.age import births
from graftax._core.state.fill import holding_squares, zero_count
from graftax._core.state.slots import Count, declaration
from graftax._core.types import GradientTransformation, OptState, Params, PyTree, Updates


def from_kernel(
    kernel: Kernel,
    cls: Any,
    start: Callable[[Params], Mapping[str, PyTree]],
    options: Callable[[Any], Mapping[str, Any]],
) -> GradientTransformation:
    """The transformation whose state is a `cls`, and whose update is one call of `kernel`.

    The kernel's arguments and results are matched to the state's fields by name. It gets None for
    a slot that `cls` lacks. The fields `count` and `born` are looked after here.

    Args:
        kernel: The formula. Its first result is the update.
        cls: A NamedTuple of slots, with or without those two fields.
        start: Gives the first value of each slot, from the parameters.
        options: Gives the kernel's keyword arguments, from the count that includes this update,
            or from None if there is no count.
    """
    counted = "count" in cls._fields

    def init(params: Params) -> OptState:
        count = {"count": zero_count()} if counted else {}
        born = {"born": births(params)} if "born" in cls._fields else {}
        return holding_squares(cls(**count, **start(params), **born))

    def step(updates: Updates, state: OptState, params: Params) -> tuple[Updates, OptState]:
        fields = state._asdict()
        if counted:
            fields["count"] = safe_increment(state.count)
        trees = (params if name == "p" else fields.get(name) for name in kernel.inputs[1:])
        updates, *slots = kernel(updates, *trees, **options(fields.get("count")))
        fields.update(zip(kernel.results[1:], slots, strict=True))
        return updates, cls(*map(fields.get, cls._fields))

    def step_without_params(updates: Updates, state: OptState) -> tuple[Updates, OptState]:
        return step(updates, state, None)

    update: Any = step if "p" in kernel.inputs else step_without_params
    return GradientTransformation(init, Expecting(cls, update))


def only_reporting(name: str, tx: GradientTransformation) -> GradientTransformation:
    """`tx`, whose state only reports on the last update. So None will do for it, as in optax."""
    link = own_link(name, tx.update)

    def update(updates: Updates, state: OptState) -> tuple[Updates, OptState]:
        return link(updates, tx.init(updates) if state is None else state, None, {})

    return GradientTransformation(tx.init, update)


def from_update(
    cls: Any,
    start: Callable[[Params], Mapping[str, PyTree]],
    update: Callable[..., tuple[Updates, OptState]],
) -> GradientTransformation:
    """The transformation whose state is a `cls`, where `from_kernel`'s one pass is too few.

    Args:
        cls: A declared NamedTuple.
        start: Gives the first value of each field but the counts and `born`.
        update: The update. It may mix dtypes, as a schedule's need not be the state's.
    """
    declared = declaration(cls)
    assert declared, "declare the class first"
    counts = {name: kind.start for name, kind in declared.fields.items() if isinstance(kind, Count)}

    def init(params: Params) -> OptState:
        first = {name: jnp.full((), count, jnp.int32) for name, count in counts.items()}
        born = {"born": births(params)} if "born" in cls._fields else {}
        return holding_squares(cls(**first, **start(params), **born))

    @functools.wraps(update)
    def step(*args: Any, **extra_args: Any) -> tuple[Updates, OptState]:
        with jax.numpy_dtype_promotion("standard"):
            return update(*args, **extra_args)

    return GradientTransformation(init, Expecting(cls, step))
