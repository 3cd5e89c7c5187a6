"""Take a slot's arrays through the edits that their parameter went through.

Everything here is lazy: a `Piece` knows its axes and shape at once, and its values on request.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from graftax._core.numerics import divide
from graftax._core.state.slots import Axes, Shape
from graftax.surgery._origins import Old, Origin, Picked, Resized, Stacked, Taken, Without

# Gives the old array with some number and shape. A reader that gives True everywhere shows which
# entries of a piece are old, because every edit fills the others with zeros.
Reader: TypeAlias = Callable[[int, Shape], Array]


@dataclasses.dataclass(frozen=True)
class Piece:
    """An array on its way.

    Attributes:
        axes: The parameter axis that each of its axes follows.
        shape: Its shape.
        read: Computes it.
        sources: The old arrays that it is made of.
        has_new: Some entries may be new.
        untouched: It is its one source.
    """

    axes: Axes
    shape: Shape
    read: Callable[[Reader], Array]
    sources: frozenset[int]
    has_new: bool = False
    untouched: bool = False

    def then(self, step: Callable[[Array], Array], **changes: Any) -> "Piece":
        """This piece after one more step."""
        return dataclasses.replace(
            self, read=lambda reader: step(self.read(reader)), untouched=False, **changes
        )


def old_piece(number: int, axes: Axes, shape: Shape) -> Piece:
    """An array of the old state."""
    return Piece(axes, shape, lambda read: read(number, shape), frozenset([number]), untouched=True)


def carried(
    origin: Origin | None, start: Callable[[Old, frozenset[str]], list[Piece]], summary: str | None
) -> list[Piece]:
    """The pieces of an origin.

    Args:
        origin: The origin.
        start: Gives an old parameter's pieces, without those of some fields.
        summary: How the slot condenses axes that it lacks, if it says.
    """

    def walk(origin: Origin | None, dropped: frozenset[str]) -> list[Piece]:
        if origin is None:
            return []
        if isinstance(origin, Old):
            return start(origin, dropped)
        if isinstance(origin, Stacked):
            stacks = _stacked([{p.axes: p for p in walk(s, dropped)} for s in origin.sources])
            return [_pooled(piece) if _is_square(piece) else piece for piece in stacks]
        if isinstance(origin, Without):
            return walk(origin.source, dropped | origin.fields)
        pieces = walk(origin.source, dropped)
        if isinstance(origin, Picked):
            # The covariance between the layers has no meaning for one, and is no loss.
            spent = frozenset().union(*(p.sources for p in pieces if p.axes == (0, 0)))
            kept = (p for p in pieces if p.axes != (0, 0) and (summary or 0 in p.axes))
            picked = (_picked(piece, origin, summary) for piece in kept)
            return [dataclasses.replace(p, sources=p.sources | spent) for p in picked]
        if isinstance(origin, Taken):
            return [_taken(piece, origin) for piece in pieces]
        assert isinstance(origin, Resized)
        return [_resized(piece, origin.shape) for piece in pieces]

    return walk(origin, frozenset())


def _is_square(piece: Piece) -> bool:
    return any(axis is not None and piece.axes.count(axis) > 1 for axis in piece.axes)


def _pooled(stack: Piece) -> Piece:
    """The covariance of a stack along an inner axis, which is the sum of its layers'."""
    return stack.then(
        lambda x: x.any(0) if x.dtype == bool else x.sum(0),
        axes=stack.axes[1:],
        shape=stack.shape[1:],
    )


def _resized(piece: Piece, param: Shape) -> Piece:
    shape = tuple(
        n if a is None else param[a] for a, n in zip(piece.axes, piece.shape, strict=True)
    )
    if shape == piece.shape:
        return piece
    # A negative padding cuts.
    edges = [(0, new - old, 0) for new, old in zip(shape, piece.shape, strict=True)]
    grows = piece.has_new or any(high > 0 for _, high, _ in edges)
    return piece.then(
        lambda x: lax.pad(x, jnp.zeros((), x.dtype), edges), shape=shape, has_new=grows
    )


def _taken(piece: Piece, edit: Taken) -> Piece:
    # A covariance follows one axis twice.
    for axis in (i for i, followed in enumerate(piece.axes) if followed == edit.axis):
        piece = _taken_along(piece, axis, edit.indices)
    return piece


def _taken_along(piece: Piece, axis: int, indices: Any) -> Piece:
    size = piece.shape[axis]
    shape = (*piece.shape[:axis], len(indices), *piece.shape[axis + 1 :])

    def take(x: Array) -> Array:
        if not size:
            return jnp.zeros(shape, x.dtype)
        return jnp.take(x, jnp.where(indices < 0, size, indices), axis, mode="fill", fill_value=0)

    has_new = piece.has_new or isinstance(indices, Array) or bool((indices < 0).any())
    return piece.then(take, shape=shape, has_new=has_new)


def _picked(piece: Piece, edit: Picked, summary: str | None) -> Piece:
    axes = tuple(a and a - 1 for a in piece.axes if a != 0)
    if 0 not in piece.axes:
        count = edit.source.shape[0] if summary == "sum" else 1
        return piece.then(lambda x: x if count == 1 or x.dtype == bool else x / count, axes=axes)
    axis = piece.axes.index(0)
    shape = piece.shape[:axis] + piece.shape[axis + 1 :]
    pick = functools.partial(lax.dynamic_index_in_dim, index=edit.position, axis=axis)
    return piece.then(lambda x: pick(x, keepdims=False), axes=axes, shape=shape)


def _stacked(members: Sequence[Mapping[Axes, Piece]]) -> list[Piece]:
    present = [member for member in members if member]

    def stack(first: Piece) -> Piece:
        def read(reader: Reader) -> Array:
            rows = [member[first.axes].read(reader) if member else None for member in members]
            like = next(row for row in rows if row is not None)
            return jnp.stack([jnp.zeros_like(like) if row is None else row for row in rows])

        pieces = [member[first.axes] for member in present]
        return Piece(
            (0, *(None if a is None else a + 1 for a in first.axes)),
            (len(members), *first.shape),
            read,
            frozenset().union(*(piece.sources for piece in pieces)),
            len(present) < len(members) or any(piece.has_new for piece in pieces),
        )

    return [
        stack(first)
        for first in (present[0].values() if present else ())
        if all(first.axes in m and m[first.axes].shape == first.shape for m in present)
    ]


def arranged(piece: Piece, axes: Axes) -> Piece | None:
    """`piece` with its axes in the order `axes`, or None if it has others."""
    if piece.axes == axes:
        return piece
    if sorted(map(str, piece.axes)) != sorted(map(str, axes)):
        return None
    own = iter(i for i, a in enumerate(piece.axes) if a is None)
    order = [next(own) if a is None else piece.axes.index(a) for a in axes]
    shape = tuple(piece.shape[i] for i in order)
    return piece.then(lambda x: x.transpose(order), axes=axes, shape=shape)


def squeezed(piece: Piece) -> Piece:
    """`piece` without those of its own axes that have length 1."""
    kept = [(a, n) for a, n in zip(piece.axes, piece.shape, strict=True) if (a, n) != (None, 1)]
    axes, shape = tuple(a for a, _ in kept), tuple(n for _, n in kept)
    return (
        piece
        if axes == piece.axes
        else piece.then(lambda x: x.reshape(shape), axes=axes, shape=shape)
    )


def spread(x: Array, axes: Axes, rank: int) -> Array:
    """An array that follows some axes in order, made ready to broadcast against its parameter."""
    return jnp.expand_dims(x, [axis for axis in range(rank) if axis not in axes])


def expanded(pieces: Sequence[Piece], param: Shape) -> list[Piece]:
    """The estimate for each element, from its means over two different axes."""
    if len(pieces) != 2:
        return list(pieces)
    rows, columns = pieces
    lacking = [axis for axis in rows.axes if axis is not None and axis not in columns.axes]

    def read(reader: Reader) -> Array:
        r, c = (spread(piece.read(reader), piece.axes, len(param)) for piece in pieces)
        return r & c if r.dtype == bool else divide(r, r.mean(lacking, keepdims=True)) * c

    return [Piece(tuple(range(len(param))), param, read, rows.sources | columns.sources)]
