"""What the optimizers that keep scalars or a copy of the parameters in their state share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from graftax._core.age import births
from graftax._core.fill import full, running_sum, slot_dtype
from graftax._core.numerics import is_trainable, real_dtype, widen
from graftax._core.slots import Count, Slot, declaration
from graftax._core.types import GradientTransformation, OptState, Params, PyTree, Updates

WEIGHTS = Slot(copies_params=True)


def copy_of(params: Params, dtype: Any = None) -> PyTree:
    """A slot that starts at the parameters' values, in buffers of its own."""

    def copy(param: Any) -> Any:
        own = getattr(param, "dtype", None)
        if own is not None and jnp.issubdtype(own, jax.dtypes.prng_key):
            return full(param)
        return jnp.array(param, slot_dtype(param, dtype))

    return jax.tree.map(copy, params)


def trainable(params: Params) -> Params:
    """The parameters, with None for those that no gradient reaches."""
    return jax.tree.map(lambda p: p if is_trainable(p) else None, params)


def scalars(
    params: Params, dtype: Any, *, widest: bool = False, **values: ArrayLike
) -> dict[str, Array]:
    """The first values of fields that belong to no single parameter.

    Args:
        params: The parameters. The default dtype is the narrowest of theirs, as in optax.
        dtype: The factory's `scalar_dtype`.
        widest: Default to the widest instead.
        **values: The values, by field.
    """
    if dtype is None:
        dtypes = {real_dtype(slot_dtype(p)) for p in jax.tree.leaves(trainable(params))}
        dtype = (max if widest else min)(dtypes, key=lambda d: d.itemsize, default=jnp.float32)
    # For its warning: these fields gather small changes for the whole of training.
    dtype = running_sum(0.0, dtype, "scalar_dtype").dtype
    return {name: jnp.array(value, dtype) for name, value in values.items()}


def inner(a: Array, b: Array) -> Array:
    """The real inner product."""
    return jnp.sum((a.conj() * b).real)


def as_loss(factory: str, value: Any) -> Array:
    """The extra argument `value`, as a scalar in float32 or wider."""
    if value is None or jnp.size(value) != 1:
        got = "None" if value is None else f"shape {jnp.shape(value)}"
        raise ValueError(f"{factory}: value must be one number, but got {got}. Pass the mean loss.")
    return widen(value).reshape(())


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
        return cls(**first, **start(params), **born)

    @functools.wraps(update)
    def step(*args: Any, **extra_args: Any) -> tuple[Updates, OptState]:
        with jax.numpy_dtype_promotion("standard"):
            return update(*args, **extra_args)

    step.__annotations__ = {"state": cls}
    return GradientTransformation(init, step)


def value_at(rate: Any, count: Array) -> Any:
    """A number, or a schedule's value at `count`, in float32 or wider."""
    rate = rate(count) if callable(rate) else rate
    return float(rate) if isinstance(rate, int | float) else widen(rate)
