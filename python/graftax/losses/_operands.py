"""What every loss does to its arguments: check their shapes, and widen their dtypes."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from graftax._core.numerics import common_dtype, wide_dtype

# The axes that a loss sums over. None is all of them.
Axis: TypeAlias = int | tuple[int, ...] | None


def widened(*operands: ArrayLike) -> tuple[np.dtype[Any], list[Array]]:
    """The dtype that the operands promote to, for the result; and each in float32 or wider."""
    arrays = [jnp.asarray(x) for x in operands]
    dtype = common_dtype(arrays)
    return dtype, [x.astype(wide_dtype(dtype)) for x in arrays]


def floating(loss: str, name: str, value: ArrayLike) -> Array:
    """A model's output. Integers there usually mean that two arguments have changed places."""
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{loss}: {name} must be floating, but its dtype is {array.dtype}. "
            "Check the order of the arguments, or convert it with .astype(float)."
        )
    return array


def _listed(shapes: dict[str, tuple[int, ...]]) -> str:
    return " and ".join(f"{name} has shape {shape}" for name, shape in shapes.items())


def same_shape(loss: str, **operands: ArrayLike) -> None:
    """Raise unless the operands have one shape."""
    shapes = {name: np.shape(x) for name, x in operands.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"{loss}: {_listed(shapes)}. Give them the same shape.")


def joint_shape(loss: str, **operands: ArrayLike | None) -> tuple[int, ...]:
    """The shape that the operands broadcast to, unless they do so by a stray last axis."""
    shapes = {name: np.shape(x) for name, x in operands.items() if x is not None}
    try:
        joint = np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(
            f"{loss}: {_listed(shapes)}, which do not broadcast. Give them the same shape."
        ) from None
    if joint not in shapes.values():
        names = {shape: name for name, shape in shapes.items()}
        for shape, flat in names.items():
            if column := names.get((*shape, 1)):
                raise ValueError(
                    f"{loss}: {_listed(shapes)}, so they would broadcast to {joint} and pair "
                    f"each example with all others. Pass {column}[..., 0], or {flat}[..., None]. "
                    f"If all pairs are meant, pass {flat}[None]."
                )
    return joint


def axes_of(loss: str, axis: Axis, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`axis` as negative numbers, which mean the same in all operands that broadcast."""
    rank = len(shape)
    axes = list(range(rank)) if axis is None else np.ravel(axis).tolist()
    if not all(-rank <= a < rank for a in axes) or len({a % rank for a in axes}) < len(axes):
        raise ValueError(f"{loss}: axis={axis} does not name distinct axes of the shape {shape}.")
    return tuple(a % rank - rank for a in axes)


def spans(x: ArrayLike, shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
    """Whether `x` needs no broadcasting along `axes` to reach `shape`."""
    padded = (1,) * len(shape) + np.shape(x)
    return all(padded[a] == shape[a] for a in axes)


def check_spans(
    loss: str, shape: tuple[int, ...], axes: tuple[int, ...], **operands: ArrayLike
) -> None:
    """Raise if an operand would be repeated along the axes that it is normalised over."""
    for name, x in operands.items():
        if not spans(x, shape, axes):
            raise ValueError(
                f"{loss}: {name} has shape {np.shape(x)} and would be repeated along the summed "
                f"axis to reach {shape}. Give it one entry for each class or feature."
            )


def check_not_indices(
    loss: str, name: str, labels: ArrayLike, shape: tuple[int, ...], axes: tuple[int, ...]
) -> None:
    """Raise for a column of class indices where a distribution over the classes belongs."""
    labels = jnp.asarray(labels)
    if labels.ndim and jnp.issubdtype(labels.dtype, jnp.integer) and not spans(labels, shape, axes):
        raise ValueError(
            f"{loss}: {name} has integers of shape {labels.shape}, but the shape {shape} needs a "
            "weight for each class. Convert class indices with jax.nn.one_hot."
        )


def refuse_padding(loss: str, labels: ArrayLike, fix: str, counted: Array | None = None) -> None:
    """Raise for a negative class index of an example that counts, unless either is traced."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((labels, counted))):
        return
    with jax.ensure_compile_time_eval():
        index = jnp.asarray(labels).astype(int)
        least = int(jnp.min(index if counted is None else jnp.where(counted, index, 0), initial=0))
    if least < 0:
        raise ValueError(f"{loss}: labels holds {least}, which is no class. For padding, {fix}.")


def of_classes(losses: Array, labels: Array, classes: int) -> Array:
    """`losses`, with NaN and a gradient of 0 where the label is no class.

    JAX would count a negative index from the end, so padding would be learned as a class.
    """
    index = labels.astype(int)
    return jnp.where((index >= 0) & (index < classes), losses, jnp.nan)


def boolean(loss: str, where: ArrayLike | None) -> Array | None:
    """A mask. Numbers are refused, since 0 means "keep" in a mask that is added to logits."""
    if where is None:
        return None
    where = jnp.asarray(where)
    if where.dtype != bool:
        raise ValueError(
            f"{loss}: where must be boolean, but its dtype is {where.dtype}. "
            "Pass an array that is True for the entries that count, such as mask != 0."
        )
    return where


def masked(x: Array, where: Array | None, shape: tuple[int, ...], fill: float = 0) -> Array:
    """Broadcast `x` to `shape`, with `fill` outside the mask.

    Losses mask their inputs, not their terms: a NaN in a dropped term still spoils the gradient.
    """
    x = jnp.broadcast_to(x, shape)
    return x if where is None else jnp.where(lax.broadcast_to_rank(where, x.ndim), x, fill)
