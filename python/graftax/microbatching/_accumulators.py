"""Ways to join the results of microbatches."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graftax._core.align import Columns, leaf_paths
from graftax._core.errors import first_few
from graftax._core.numerics import mean, widen
from graftax._core.types import PyTree
from graftax._core.values import brief
from graftax.tree._operands import is_float0, is_narrow, unnarrow


class AccumulationType(enum.Enum):
    """The built-in accumulators. Sums and means of 16-bit results are kept in float32 to the end.

    Attributes:
        MEAN: The sum, divided by the number of microbatches, whether they are real or not.
        SUM: The sum.
        RUNNING_MEAN: The mean of the real microbatches.
        CONCAT: The results joined along their first axis, in the order of the examples. Those of
            microbatches that are not real are zero.
    """

    MEAN = 1
    SUM = 2
    RUNNING_MEAN = 3
    CONCAT = 4


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """A way of your own to join results.

    Attributes:
        init: `init(result) -> carry`, where `result` holds `ShapeDtypeStruct`s.
        update: `update(carry, result, index) -> carry`, for each microbatch.
        finalize: `finalize(carry)` gives the answer.
        aggregate: `aggregate(results) -> result` joins the examples of one microbatch, along the
            first axis. Only `micro_vmap` and `micro_grad` call it.

    Examples:
        >>> peak = gx.microbatching.Accumulator(
        ...     init=lambda result: jnp.full_like(result, -jnp.inf),
        ...     update=lambda carry, result, index: jnp.maximum(carry, result),
        ...     finalize=lambda carry: carry,
        ...     aggregate=jnp.max,
        ... )
        >>> float(gx.microbatch(jnp.max, 0, 2, peak)(jnp.arange(6.0)))
        5.0
    """

    init: Callable[[PyTree], PyTree]
    update: Callable[[PyTree, PyTree, Array], PyTree]
    finalize: Callable[[PyTree], PyTree]
    aggregate: Callable[[PyTree], PyTree]


def check_accumulators(name: str, accumulators: PyTree) -> None:
    """Raise unless each leaf is an accumulator."""
    for leaf in jax.tree.leaves(accumulators):
        if not isinstance(leaf, AccumulationType | Accumulator):
            raise ValueError(
                f"{name}: accumulator must be an AccumulationType, such as AccumulationType.SUM, "
                f"an Accumulator, or a tree of them, but got {brief(leaf)}."
            )


def resolve(name: str, accumulators: PyTree, like: PyTree, count: int | None) -> Accumulator:
    """One accumulator for `count` results shaped `like`, from a prefix tree of them.

    With a count of None there is no loop, and `aggregate` gives the answer.
    """
    given = Columns("accumulator", accumulators)
    try:
        pieces = given.structure.flatten_up_to(like)
    except (ValueError, TypeError):
        raise ValueError(
            f"{name}: accumulator has entries at {_places(accumulators)}, but the function's "
            f"result has {_places(like)}. Give one accumulator, or a tree of them with the "
            "result's outer containers."
        ) from None
    members = []
    for own, piece, path in zip(given.leaves, pieces, given.paths(), strict=True):
        if own is None and jax.tree.leaves(piece):
            raise ValueError(f"{name}: the result at {path or '(the root)'!r} has no accumulator.")
        if not isinstance(own, Accumulator):
            leaves, structure = jax.tree.flatten(piece)
            own = _side_by_side(structure, [_built_in(own, leaf, count) for leaf in leaves])
        members.append(own)
    return _side_by_side(given.structure, members)


def _places(tree: PyTree) -> str:
    return first_few([repr(path or "(the root)") for path in leaf_paths(tree)]) or "no place"


def _side_by_side(structure: Any, members: list[Accumulator]) -> Accumulator:
    """Give each member its own part of the results. The carry is a list."""

    def parts(tree: PyTree) -> Any:
        return zip(members, structure.flatten_up_to(tree), strict=True)

    return Accumulator(
        lambda result: [own.init(part) for own, part in parts(result)],
        lambda carry, result, index: [
            own.update(held, part, index)
            for held, (own, part) in zip(carry, parts(result), strict=True)
        ],
        lambda carry: structure.unflatten(
            [own.finalize(held) for own, held in zip(members, carry, strict=True)]
        ),
        lambda results: structure.unflatten([own.aggregate(part) for own, part in parts(results)]),
    )


def _built_in(kind: AccumulationType, like: Any, count: int | None) -> Accumulator:
    """The accumulator for one array. Only the last of its functions to run rounds to 16 bits."""
    if kind is AccumulationType.CONCAT:
        return Accumulator(
            lambda result: lax.broadcast(jnp.zeros_like(result), (count or 0,)),
            lambda carry, result, index: lax.dynamic_update_index_in_dim(carry, result, index, 0),
            _interleave,
            lambda results: results,
        )
    if is_float0(like):
        # A buffer's gradient must not become a float, which an optimizer would refuse.
        return Accumulator(
            lambda result: jnp.zeros(result.shape, bool),
            lambda carry, result, index: carry,
            lambda carry: np.zeros(carry.shape, like.dtype),
            lambda results: np.zeros(results.shape[1:], like.dtype),
        )

    def rounded(total: Array) -> Array:
        return total.astype(like.dtype) if is_narrow(like) else total

    def partial(total: Array) -> Array:
        return rounded(total) if count is None else total

    if kind is AccumulationType.SUM:
        return Accumulator(
            lambda result: unnarrow(jnp.zeros_like(result)),
            lambda carry, result, index: carry + unnarrow(result),
            rounded,
            lambda results: partial(jnp.sum(unnarrow(results), 0)),
        )
    running = kind is AccumulationType.RUNNING_MEAN

    def update(carry: Array, result: Array, index: Array) -> Array:
        if not running:
            return carry + widen(result)
        share = 1 / (index + 1).astype(carry.dtype)
        return (1 - share) * carry + share * widen(result)

    return Accumulator(
        lambda result: widen(jnp.zeros_like(result)),
        update,
        lambda carry: rounded(carry if running else carry / (count or 1)),
        lambda results: partial(mean(widen(results), 0)),
    )


def _interleave(stacked: Array) -> Array:
    if stacked.ndim == 1:
        return stacked
    count, size, *rest = stacked.shape
    return jnp.swapaxes(stacked, 0, 1).reshape(size * count, *rest)
