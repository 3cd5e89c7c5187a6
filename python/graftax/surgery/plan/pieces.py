"""Take a slot's arrays through the expression that their parameter went through.

A slot need not have all of its parameter's axes, so each array on the way says which it follows.
An array that an operation leaves no meaning is let go, and the caller sees what remains.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graftax._core.state.slots import Axes, Shape, Slot
from graftax.surgery.change import nodes
from graftax.surgery.change.nodes import Node, is_traced, reads, resized
from graftax.surgery.run import ops
from graftax.surgery.run.program import Apply, Const, Expr, ordered

_NO_DEGREE = "its Slot declares no degree, so it cannot be merged or scaled"


@dataclasses.dataclass(frozen=True)
class Piece:
    """An array on its way.

    Attributes:
        axes: The parameter axis that each of its axes follows.
        shape: Its shape.
        value: Computes it, with zeros for the new entries.
        sources: The old arrays that it is made of, each with its field.
        known: Computes which entries are old, unless all are.
        intact: Its values are those of its one source, where they were.
    """

    axes: Axes
    shape: Shape
    value: Expr
    sources: frozenset[tuple[int, str]]
    known: Expr | None = None
    intact: bool = True

    @property
    def mask(self) -> Expr:
        """Computes which entries are old."""
        return self.known or Apply(ops.full, (), (self.shape, bool, True))

    def moved(
        self,
        op: Callable[..., Any],
        *args: Any,
        by: Sequence[Expr] = (),
        adds: bool = False,
        **to: Any,
    ) -> "Piece":
        """After an operation that moves entries, and that may add some."""
        known = Apply(op, (self.mask, *by), args) if adds or self.known else None
        value = Apply(op, (self.value, *by), args)
        return dataclasses.replace(self, value=value, known=known, intact=False, **to)

    def revalued(self, op: Callable[..., Any], *args: Any, by: Sequence[Expr] = ()) -> "Piece":
        """After an operation that changes values where they are."""
        return dataclasses.replace(self, value=Apply(op, (self.value, *by), args), intact=False)

    def scaled(self, factor: float) -> "Piece":
        """Times a number."""
        return self if factor == 1 else self.revalued(ops.times, factor)

    def reshaped(self, axes: Sequence[int | None], shape: Sequence[int]) -> "Piece":
        """The same entries in the same order, as following other axes."""
        if tuple(shape) == self.shape:
            return dataclasses.replace(self, axes=tuple(axes))
        return self.moved(ops.reshape, tuple(shape), axes=tuple(axes), shape=tuple(shape))

    def renumbered(self, new: Callable[[int], int]) -> "Piece":
        """After its parameter's axes got other numbers."""
        return self.reshaped([None if a is None else new(a) for a in self.axes], self.shape)

    def places(self, axis: int) -> list[int]:
        """Its axes that follow one of the parameter's, the last first. A covariance has two."""
        return [i for i, followed in enumerate(self.axes) if followed == axis][::-1]

    def reduced(self, how: str, places: Sequence[int]) -> "Piece":
        """The "sum", "mean", "max" or "min" over some of its own axes."""
        if not places:
            return self
        axes, shape = (
            [x for i, x in enumerate(xs) if i not in places] for xs in (self.axes, self.shape)
        )
        less = self.moved(ops.reduce, how, tuple(places), axes=tuple(axes), shape=tuple(shape))
        mean = Apply(ops.mean_of_known, (self.value, self.mask), (tuple(places),))
        return dataclasses.replace(less, value=mean) if how == "mean" else less

    def arranged(self, axes: Axes, shape: Shape) -> "Piece | None":
        """With those axes and that shape, if it differs only in their order and in lengths of 1."""
        if (self.axes, self.shape) == (axes, shape):
            return self
        free = [i for i, size in enumerate(self.shape) if size != 1]
        order = []
        for wanted in (pair for pair in zip(axes, shape, strict=True) if pair[1] != 1):
            place = next((i for i in free if (self.axes[i], self.shape[i]) == wanted), None)
            if place is None:
                return None
            order.append(free.pop(free.index(place)))
        if free:
            return None
        if order == sorted(order):
            return self.reshaped(axes, shape)
        order += [i for i in range(len(self.shape)) if i not in order]
        turned = self.moved(ops.transpose, tuple(order), shape=tuple(self.shape[i] for i in order))
        return turned.reshaped(axes, shape)

    def spread(self, param: Shape) -> "Piece | None":
        """With all of its parameter's axes, of length 1 where it lacks them."""
        shape = tuple(size if axis in self.axes else 1 for axis, size in enumerate(param))
        return self.arranged(tuple(range(len(param))), shape)


def summary_of(slot: Slot) -> str | None:
    """How a slot condenses the axes that it lacks."""
    return "mean" if slot.mean_of else slot.summary


class Follower:
    """Takes one slot through expressions.

    Args:
        slot: Its declaration.
        dtype: The dtype of its pieces.
        start: Gives an old parameter's pieces.
        is_dropped: Whether a piece is gone once some fields are.

    Attributes:
        lossy: A piece was let go.
        hides_loss: An input that had lost all its pieces was then joined to others.
        regrouped: An axis was split or merged.
        refusal: Why else a piece was let go, if the shapes do not show it.
    """

    def __init__(
        self,
        slot: Slot,
        dtype: Any,
        start: Callable[[nodes.Old], list[Piece]],
        is_dropped: Callable[[Piece, frozenset[str]], bool] = lambda piece, fields: False,
    ) -> None:
        self._slot, self._dtype, self._start, self._is_dropped = slot, dtype, start, is_dropped
        self._summary = summary_of(slot)
        self.lossy = self.hides_loss = self.regrouped = False
        self.refusal = ""

    def __call__(self, root: Node) -> list[Piece]:
        """The pieces of an expression."""
        done: dict[Node, list[Piece]] = {}
        for node in ordered([root]):
            done[node] = self._step(node, [done[source] for source in node.inputs])
        return done[root]

    def _step(self, node: Node, inputs: list[list[Piece]]) -> list[Piece]:
        found: Sequence[Piece | None] = []
        match node:
            case nodes.Old():
                found = self._start(node)
            case nodes.Gather():
                found = self._gather(node, inputs[0])
            case nodes.Concat() | nodes.Select():
                found = self._joined(node, inputs)
            case nodes.Transpose():
                found = [piece.renumbered(node.order.index) for piece in inputs[0]]
            case nodes.Reshape():
                found = [self._reshape(node, piece) for piece in inputs[0]]
            case nodes.Merge():
                found = [self._merge(node, piece) for piece in inputs[0]]
            case nodes.Scale():
                found = [self._scale(node, piece) for piece in inputs[0]]
            case nodes.Noted():
                found = [p for p in inputs[0] if not self._is_dropped(p, node.dropped)]
        left = [piece for piece in found if piece]
        self.hides_loss |= (
            self.lossy
            and len(inputs) > 1
            and not all(inputs)
            and any(map(reads, (x for x, own in zip(node.inputs, inputs, strict=True) if not own)))
        )
        self.lossy |= not isinstance(node, nodes.Noted) and len(left) < max(
            map(len, inputs), default=0
        )
        return left

    def _gather(self, node: nodes.Gather, before: list[Piece]) -> list[Piece | None]:
        axis, index, size = node.axis, node.index, node.inputs[0].shape[node.axis]
        after = [_rows(piece, axis, index) for piece in before]
        lacking = [i for i, piece in enumerate(before) if axis not in piece.axes]
        if self._summary == "mean" and len(before) == 2 and len(lacking) == 1:
            (i,) = lacking
            after[i] = _rebalanced(before[i], before[1 - i], after[1 - i], axis)
        if not isinstance(index, int):
            return list(after)

        def without_axis(piece: Piece) -> Piece | None:
            places = piece.places(axis)
            if len(places) > 1:
                # The covariance between the layers has no meaning for one, and is no loss.
                return piece.reshaped((None, None), piece.shape)
            if not (places or self._summary):
                return None
            piece = piece.scaled(1 / size if self._summary == "sum" and not places else 1)
            kept = [(a, n) for a, n in zip(piece.axes, piece.shape, strict=True) if a != axis]
            piece = piece.reshaped([a for a, _ in kept], [n for _, n in kept])
            return piece.renumbered(lambda a: a - (a > axis))

        found = list(map(without_axis, after))
        spent = [p for p, q in zip(found, after, strict=True) if p and len(q.places(axis)) > 1]
        extra = frozenset().union(*(piece.sources for piece in spent))
        return [
            dataclasses.replace(p, sources=p.sources | extra) for p in found if p and p not in spent
        ]

    def _reshape(self, node: Node, piece: Piece) -> Piece | None:
        before = node.inputs[0].shape
        groups = nodes.regrouped(before, node.shape)
        self.regrouped |= any(len(old) + len(new) > 2 for old, new in groups)
        # Axes of length 1 come and go freely. A stack needs them, so the piece gets all.
        order = [i for i, axis in enumerate(piece.axes) if axis is None]
        axes: list[int | None] = [None] * len(order)
        shape = [piece.shape[i] for i in order]
        units: list[tuple[list[int], list[int]]]
        units = [([], [axis]) for axis, size in enumerate(node.shape) if size == 1]
        for old, new in sorted([*groups, *units], key=lambda group: group[1]):
            places = [i for axis in old for i in piece.places(axis)[::-1]]
            times = len(places) if len(old) == len(new) == 1 else int(bool(places) or not old)
            if len(places) != times * len(old) or (
                places and {piece.axes[i] for i in places} != {*old}
            ):
                return None
            order, axes = order + places, axes + list(new) * times
            shape += [node.shape[axis] for axis in new] * times
        if [i for i in order if piece.shape[i] > 1] != [
            i for i in sorted(order) if piece.shape[i] > 1
        ]:
            order += [i for i in range(len(piece.shape)) if i not in order]
            piece = piece.moved(
                ops.transpose, tuple(order), shape=tuple(piece.shape[i] for i in order)
            )
        return piece.reshaped(axes, shape)

    def _merge(self, node: nodes.Merge, piece: Piece) -> Piece | None:
        slot, places = self._slot, piece.places(node.axis)
        if slot.births or slot.copies_params:
            how = "max" if slot.births else "sum"
        elif slot.degree is None:
            self.refusal = _NO_DEGREE
            return None
        else:
            # What is in the units of an update does not add up as gradients do.
            how = "sum" if slot.degree else "max" if self._summary == "max" else "mean"
        if not places and self._summary is None:
            return None
        if not places and how == "sum" and self._summary != "sum":
            piece = piece.scaled(node.inputs[0].shape[node.axis])
        return piece.reduced(how, places).renumbered(lambda axis: axis - (axis > node.axis))

    def _scale(self, node: nodes.Scale, piece: Piece) -> Piece | None:
        slot, factor = self._slot, node.factor
        power = (
            node.weights
            if slot.copies_params
            else 0
            if slot.births
            else node.moments and slot.degree
        )
        if power is None:
            self.refusal = _NO_DEGREE
            return None
        if not power:
            return piece
        axes = [axis for axis, size in enumerate(factor.shape) if size > 1]
        counts = {len(piece.places(axis)) for axis in axes} or {1}
        if len(counts) > 1 or 0 in counts:
            self.refusal = "its weights take different factors along an axis that it lacks"
            return None
        (count,) = counts
        for turn in range(count):
            places = [piece.places(axis)[turn] for axis in axes]
            piece = piece.revalued(
                ops.times, power / count, slot.signed, by=[_placed(factor, places, piece)]
            )
        return piece

    def _joined(
        self, node: nodes.Concat | nodes.Select, inputs: list[list[Piece]]
    ) -> list[Piece | None]:
        """Join the pieces that follow the same axes in every input that has any."""
        axis = node.axis if isinstance(node, nodes.Concat) else None

        def by_axes(pieces: list[Piece]) -> dict[Any, Piece]:
            found = {}
            for piece in pieces:
                key = sorted(
                    (-1, n) if a is None else (a, 0)
                    for a, n in zip(piece.axes, piece.shape, strict=True)
                )
                # A sum over the axis joins one that is kept by row.
                spans = self._summary == "sum" and len(piece.places(axis or 0)) == 1
                found[tuple(k for k in key if not (spans and k[0] == axis))] = piece
            return found

        members = list(map(by_axes, inputs))
        found = []
        for key in dict.fromkeys(key for member in members for key in member):
            parts = [member.get(key) for member in members]
            own_square = {a for a, _ in key} == {axis} and len(key) > 1
            if own_square or all(key in member for member in members if member):
                join = self._concat if isinstance(node, nodes.Concat) else self._select
                found.append(join(node, parts))  # type: ignore[arg-type]
        return found

    def _aligned(
        self, parts: Sequence[Piece | None], shapes: Sequence[Shape], like: Piece
    ) -> list[Piece]:
        """Each part with its axes in the order of `like`, and zeros for one that is missing."""
        found = []
        for part, param in zip(parts, shapes, strict=True):
            shape = tuple(
                n if a is None else param[a] for a, n in zip(like.axes, like.shape, strict=True)
            )
            if part is None:
                value, known = (Apply(ops.full, (), (shape, t, 0)) for t in (self._dtype, bool))
                part = Piece(like.axes, shape, value, frozenset(), known, False)
            elif len(part.axes) < len(like.axes):
                thin = tuple(
                    n if a in part.axes else 1 for a, n in zip(like.axes, shape, strict=True)
                )
                part = part.arranged(like.axes, thin) or part
                part = part.scaled(math.prod(thin) / math.prod(shape)).moved(
                    ops.broadcast, shape, shape=shape
                )
            found.append(part.arranged(like.axes, shape) or part)
        return found

    def _concat(self, node: nodes.Concat, parts: list[Piece | None]) -> Piece | None:
        present = [part for part in parts if part]
        like = max(present, key=lambda part: len(part.axes))
        places = like.places(node.axis)
        if not places and len(present) == 1:
            return like
        if not places and self._summary != "sum":
            return None
        aligned = self._aligned(parts, [source.shape for source in node.inputs], like)
        if not places:
            add = functools.partial(_combined, ops.combine, ("add",), shape=like.shape)
            return functools.reduce(
                lambda a, b: add([a, b]), (a for a, p in zip(aligned, parts, strict=True) if p)
            )
        size = node.shape[node.axis]
        # The parts of a covariance lie along its diagonal.
        for place in places[1:] if len(present) > 1 else places:
            offsets = (at for _, at in nodes.members(node))
            aligned = [
                x.moved(
                    ops.pad,
                    place,
                    at,
                    size - at - x.shape[place],
                    adds=True,
                    shape=resized(x.shape, place, size),
                )
                for x, at in zip(aligned, offsets, strict=True)
            ]
        if len(present) == 1:
            return next(x for x, part in zip(aligned, parts, strict=True) if part)
        return _combined(
            ops.concatenate, (places[0],), aligned, shape=resized(aligned[0].shape, places[0], size)
        )

    def _select(self, node: nodes.Select, parts: list[Piece | None]) -> Piece | None:
        like = next(part for part in parts if part)
        axes = [axis for axis, size in enumerate(node.mask.shape) if size > 1]
        if any(len(like.places(axis)) != 1 for axis in axes):
            # Entries that start again leave a summary over them as it is, but not an age.
            return like if None in parts and not self._slot.births else None
        mask = _placed(node.mask, [like.places(axis)[0] for axis in axes], like)
        return _combined(
            ops.choose, (), self._aligned(parts, [node.shape] * 2, like), mask, shape=like.shape
        )


def _combined(
    op: Callable[..., Any],
    args: tuple[Any, ...],
    parts: Sequence[Piece],
    *first: Expr,
    shape: Shape,
) -> Piece:
    masks = (*first, *(part.mask for part in parts))
    return Piece(
        parts[0].axes,
        shape,
        Apply(op, (*first, *(part.value for part in parts)), args),
        frozenset().union(*(part.sources for part in parts)),
        Apply(op, masks, args) if any(part.known for part in parts) else None,
        False,
    )


def _placed(array: Any, places: Sequence[int], piece: Piece) -> Expr:
    """A mask or factor whose long axes go, in order, to those places of a piece."""
    long = array.reshape([size for size in array.shape if size > 1])
    shape = [size if i in places else 1 for i, size in enumerate(piece.shape)]
    return Const(long.transpose(np.argsort(places).tolist()).reshape(shape))


def _rows(piece: Piece, axis: int, index: Any) -> Piece:
    # A row's number is no static argument, so that all layers of a stack share a compilation.
    index = np.array([index]) if isinstance(index, int) else index
    for place in piece.places(axis):
        shape = resized(piece.shape, place, len(index))
        if isinstance(index, range):
            piece = piece.moved(ops.cut, place, index, shape=shape)
        else:
            adds = is_traced(index) or bool((index < 0).any())
            by = [Const(index.astype(np.int32))]
            piece = piece.moved(ops.take, place, by=by, adds=adds, shape=shape)
    return piece


def _rebalanced(piece: Piece, before: Piece, after: Piece, axis: int) -> Piece:
    """One factor of an estimate, after the other lost or repeated rows along an axis it lacks."""
    (place,) = before.places(axis)
    shared = [a for a in before.axes if a != axis]
    if None in shared or [a for a in piece.axes if a in shared] != shared:
        return piece
    shape = tuple(n if a in shared else 1 for a, n in zip(piece.axes, piece.shape, strict=True))
    return piece.revalued(ops.rebalanced, place, shape, by=[before.value, after.value])


def expanded(pieces: Sequence[Piece], param: Shape, slot: Slot) -> list[Piece]:
    """One piece with a value for each element, from a slot's summaries of an old parameter."""
    spread = [piece.spread(param) for piece in pieces]
    found = [piece for piece in spread if piece]
    if not found or len(found) < len(spread):
        return []
    if slot.mean_of and len(found) == 2:
        lacking = tuple(a for a in pieces[0].axes if a not in pieces[1].axes)
        whole = _combined(ops.outer_estimate, (lacking,), found, shape=param)
    else:
        # Each piece bounds the quantity, so the tightest bound is the best.
        tightest = ("minimum" if slot.summary == "max" else "maximum",)
        whole = functools.reduce(
            lambda a, b: _combined(ops.combine, tightest, [a, b], shape=param), found
        )
    if len(found) == 1 and found[0].shape == param:
        return found
    return [whole.moved(ops.broadcast, param, shape=param)]
