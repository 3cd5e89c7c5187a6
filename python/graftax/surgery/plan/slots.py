"""Assign every array of the new state's slots. Those that stay need no Python loop."""

import collections
import functools
from collections.abc import Collection, Iterator

import numpy as np

from graftax._core.numerics import is_inexact, wide_dtype
from graftax._core.state.components import Keys
from graftax._core.state.per_axis import per_axis, square_per_axis
from graftax._core.state.slots import Axes, Shape, Slot
from graftax._layout.layout import Layout, Unit
from graftax._layout.leaves import Numbers, labels, lookup
from graftax.surgery.change.nodes import Gather, Node, Noted, Old, reads
from graftax.surgery.plan import ages, forecast
from graftax.surgery.plan.conversions import Conversions, slot_in_place
from graftax.surgery.plan.distances import Distances
from graftax.surgery.plan.others import assign_others
from graftax.surgery.plan.pieces import Follower, Piece, expanded, summary_of
from graftax.surgery.plan.sheet import Sheet
from graftax.surgery.run import ops
from graftax.surgery.run.program import Apply, Call, Expr, Load, ordered


class Slots:
    """Assigns the new units, one by one."""

    def __init__(self, sheet: Sheet, distances: Distances) -> None:
        self._sheet, self._distances = sheet, distances
        self._conversions = Conversions(sheet)
        self._old_shapes, self._new_shapes = labels(sheet.old.shapes(), sheet.new.shapes())

    def assign(self, unit: Unit) -> None:
        """Assign one unit's slots, and its other fields with them."""
        sheet, kept = self._sheet, self._sheet.change.kept
        groups = list(sheet.pairing.holders(unit, kept))
        changed = [param for param in sheet.change.nodes if unit.holds(param)]
        likely: collections.Counter[Unit | None] = collections.Counter()
        for holder, params in groups:
            likely[holder or self._giver(unit, kept.item(params[0]), params.item(0))] += len(params)
        for param in changed:
            likely.update(self._giver(unit, old, param) for old in reads(sheet.change.nodes[param]))
        del likely[None]
        giver = likely.most_common(1)[0][0] if likely else None
        if self._loses_history(unit, giver):
            return
        # Slots may need the new count.
        assign_others(sheet, unit, giver)

        done = np.zeros(len(kept), bool)
        for holder, params in groups:
            if holder and not self._conversions.needed(holder, unit):
                done[self._keep(holder, unit, params)] = True
        gives = bool(done.any())
        rest = unit.params[~done[unit.params]].tolist()
        found = {param: self._follow(unit, param) for param in rest}
        if giver and not gives and not any(any(pieces.values()) for pieces in found.values()):
            assign_others(sheet, unit, None)
        for param, pieces in found.items():
            self._settle(unit, param, pieces)
        forecast.new_entries(sheet, unit, found)

    def _giver(self, unit: Unit, old: int, param: int, quantity: str | None = None) -> Unit | None:
        """The old unit that has a parameter's slots for `unit`, or some quantity of them."""
        if holder := self._sheet.pairing.holder(unit, old, param):
            return holder
        return self._conversions.donor(unit, quantity, old, param)

    def _loses_history(self, unit: Unit, giver: Unit | None) -> bool:
        if not (len(unit.params) and any(unit.slot(field).history for field in unit.slots)):
            return False
        if giver and np.array_equal(np.sort(self._sheet.change.kept[unit.params]), giver.params):
            return False
        for column in giver.slots.values() if giver else ():
            reason = "it is a history of all parameters together"
            self._sheet.obstacles.update(dict.fromkeys(column.numbers.tolist(), reason))
        return True

    def _keep(self, holder: Unit, unit: Unit, params: Numbers) -> Numbers:
        """Hand over the arrays of those parameters of which every one fits, and return which."""
        kept, fits = self._sheet.change.kept, np.zeros(len(self._sheet.new.model), bool)
        fits[params] = True
        found = []
        for field, ours in unit.slots.items():
            if (theirs := holder.slots.get(field)) is None or not len(theirs.numbers):
                fits[ours.params] = False
                continue
            had, has = labels((theirs.part_keys, theirs.parts), (ours.part_keys, ours.parts))
            width = len(theirs.part_keys) + len(ours.part_keys)
            keys, wanted = theirs.params * width + had, kept[ours.params] * width + has
            order = np.argsort(keys, kind="stable")
            places = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
            sources = np.where(keys[places] == wanted, theirs.numbers[places], -1)
            fits[
                ours.params[lookup(self._old_shapes, sources) != self._new_shapes[ours.numbers]]
            ] = False
            found.append((ours, sources))
        for ours, sources in found:
            self._sheet.sources[ours.numbers[fits[ours.params]]] = sources[fits[ours.params]]
        return np.flatnonzero(fits)

    def _node(self, param: int) -> Node | None:
        if (old := self._sheet.change.kept.item(param)) >= 0:
            return Old(self._sheet.old.model.shape(old), (), old)
        return self._sheet.change.nodes.get(param)

    def _follow(self, unit: Unit, param: int) -> dict[tuple[str, int], Piece | None]:
        """The piece that becomes each array of a parameter, by its field and number."""
        node, found = self._node(param), {}
        for field in unit.slots:
            arrays = self._sheet.new.in_use(unit, field, param)
            if field == unit.births:
                continue
            self._copy_placeholders(unit, field, param, node, arrays.keys())
            for part, (number, axes) in arrays.items():
                found[field, number] = (
                    None
                    if node is None
                    else self._piece(unit, field, param, node, part, number, axes, len(arrays))
                )
        return found

    def _copy_placeholders(
        self, unit: Unit, field: str, param: int, node: Node | None, in_use: Collection[Keys]
    ) -> None:
        """A copy of a parameter has all of its arrays, even those that hold nothing."""
        while isinstance(node, Noted) and not node.dropped:
            (node,) = node.inputs
        holder = isinstance(node, Old) and self._sheet.pairing.holder(unit, node.param, param)
        if holder and isinstance(node, Old):
            theirs = holder.slots[field].cells(node.param)
            used = self._sheet.old.in_use(holder, field, node.param)
            for part, number in unit.slots[field].cells(param).items():
                unused = part in theirs and part not in used and part not in in_use
                if unused and self._old_shapes[theirs[part]] == self._new_shapes[number]:
                    self._sheet.sources[number] = theirs[part]

    def _settle(self, unit: Unit, param: int, pieces: dict[tuple[str, int], Piece | None]) -> None:
        sheet, node = self._sheet, self._node(param)
        for (field, number), piece in pieces.items():
            if piece is None or node is None:
                continue
            sources = sorted(source for source, _ in piece.sources)
            for source in sources:
                sheet.takers.setdefault(source, set()).add(param)
            value = piece.value
            if unit.slot(field).copies_params:
                value = self._distances.kept(
                    node, param, piece, sheet.first(number), self._dtype(number)
                )
            if piece.intact and value is piece.value:
                sheet.sources[number] = next(
                    n for n in sources if sheet.old.shape(n) == piece.shape
                )
                continue
            if piece.known:
                first = Apply(ops.cast, (sheet.first(number),), (self._dtype(number),))
                value = Apply(ops.choose, (piece.known, value, first))
            foreign = any(name != field for _, name in piece.sources)
            if foreign or isinstance(node, Old) or _computes(value):
                if (
                    len(sources) == 1
                    and _is_leaf(sheet.old, sources[0])
                    and _is_leaf(sheet.new, number)
                    and self._is_sole(node)
                ):
                    value = Call(ops.unless_same, (Load("state", sources[0]), value))
                sheet.compute(number, value, "converted", sources)
            else:
                shapes = {sheet.old.shape(source): None for source in sources}
                detail = f"{' and '.join(map(str, list(shapes)[:3]))} to {piece.shape}"
                sheet.compute(number, value, "resized", sources, detail)
        if unit.births:
            ages.assign(sheet, unit, param, node, functools.partial(self._giver, unit))

    def _is_sole(self, node: Node) -> bool:
        """Whether a conversion may give an old array back, as no other leaf can have it."""
        unchanged = all(isinstance(x, Old | Gather) for x in ordered([node]))
        return unchanged and all(self._readers[param] == 1 for param in reads(node))

    @functools.cached_property
    def _readers(self) -> collections.Counter[int]:
        change = self._sheet.change
        changed = (param for node in change.nodes.values() for param in reads(node))
        return collections.Counter([*change.kept.tolist(), *changed])

    def _dtype(self, number: int) -> np.dtype[np.generic]:
        """The dtype in which an array's pieces are worked on."""
        dtype = self._sheet.new.kind(number).dtype
        coded = {number, self._sheet.new.holder(number)} & self._sheet.new.scales.keys()
        return np.dtype(np.float32) if coded else wide_dtype(dtype) if is_inexact(dtype) else dtype

    def _piece(
        self,
        unit: Unit,
        field: str,
        param: int,
        node: Node,
        part: Keys,
        number: int,
        axes: Axes | str,
        parts: int,
    ) -> Piece | None:
        sheet, dtype = self._sheet, self._dtype(number)
        slot, shape = slot_in_place(sheet.new, unit, field, param), sheet.new.shape(number)
        offered: set[int] = set()

        def start(old: Old) -> list[Piece]:
            found = list(self._offer(unit, field, param, part, old, dtype))
            offered.update(source for piece in found for source, _ in piece.sources)
            return found

        def is_dropped(piece: Piece, fields: frozenset[str]) -> bool:
            return any(name in fields for _, name in piece.sources)

        follow = Follower(slot, dtype, start, is_dropped)
        pieces, piece = follow(node), None
        # A summary that one input lost would pass for that of fresh entries.
        pieces = [] if follow.hides_loss else pieces
        if not isinstance(axes, str):
            piece = _fitting(slot, pieces, axes, shape, node.shape, parts)
            whole = len(axes) == len(node.shape) and None not in axes
            if (
                not piece
                and summary_of(slot) in ("mean", "max", "min")
                and (whole or not follow.regrouped or _is_whole(pieces, node.shape))
            ):
                again = Follower(
                    slot, dtype, lambda old: expanded(start(old), old.shape, slot), is_dropped
                )
                piece = _condensed(again(node), str(summary_of(slot)), axes, shape)
        if slot.derived:
            same_rank = all(len(x.shape) == len(node.shape) for x in ordered([node]))
            return piece if piece and piece.intact and same_rank else None
        for source in offered - {source for source, _ in (piece.sources if piece else ())}:
            sheet.obstacles.setdefault(
                source, _obstacle(sheet.old.shape(source), axes, shape, follow)
            )
        return piece

    def _offer(
        self, unit: Unit, field: str, param: int, part: Keys, old: Old, dtype: np.dtype[np.generic]
    ) -> Iterator[Piece]:
        """The arrays that one old parameter has for a new array."""
        sheet, slot = self._sheet, unit.slot(field)
        holder = sheet.pairing.holder(unit, old.param, param)
        giver = holder or (slot.mean_of and self._giver(unit, old.param, param, slot.mean_of))
        if not giver:
            return
        frame = field if slot.derived else slot.basis
        if frame and len(old.shape) == len(sheet.new.model.shape(param)):
            had, has = (
                sheet.old.in_use(giver, frame, old.param),
                sheet.new.in_use(unit, frame, param),
            )
            # A factor may depend on how many there are.
            if len(had) != len(has) if slot.derived else len(had) > len(has):
                reason = f"it is in the coordinates of {frame} that are let go"
                sheet.obstacles.update(
                    dict.fromkeys(giver.slots[field].cells(old.param).values(), reason)
                )
                return
        for name in giver.slots:
            if not (giver.slot(name).mean_of == slot.mean_of if slot.mean_of else name == field):
                continue
            for own, (number, axes) in sheet.old.in_use(giver, name, old.param).items():
                if isinstance(axes, str):
                    sheet.obstacles[number] = axes
                elif (
                    own[:-1] == part[:-1]
                    if slot.axes in (per_axis, square_per_axis) or slot.summary in ("max", "min")
                    else own == part
                ):
                    value: Expr = sheet.read(number)
                    if sheet.old.kind(number).dtype != dtype:
                        value = Apply(ops.cast, (value,), (dtype,))
                    piece = Piece(axes, sheet.old.shape(number), value, frozenset([(number, name)]))
                    yield self._conversions.converted(piece, giver, name, unit, field, old.param)


def _is_leaf(layout: Layout, number: int) -> bool:
    return number not in layout.spans and number not in layout.scales


def _is_whole(pieces: list[Piece], param: Shape) -> bool:
    return len(pieces) == 1 and pieces[0].arranged(tuple(range(len(param))), param) is not None


def _fitting(
    slot: Slot, pieces: list[Piece], axes: Axes, shape: Shape, param: Shape, parts: int
) -> Piece | None:
    """The piece that is the wanted array as it is, or as a sum."""
    summary = summary_of(slot)
    # Each of several summaries may know what the wanted one does not.
    if summary in ("max", "min") and len(pieces) != parts:
        return None
    if summary == "mean" and len(pieces) > 1 and len(axes) == len(param):
        return None
    for piece in pieces:
        if found := piece.arranged(axes, shape):
            return found
    return _condensed(pieces, "sum", axes, shape) if summary == "sum" else None


def _condensed(pieces: list[Piece], how: str, axes: Axes, shape: Shape) -> Piece | None:
    """The summary of the first piece that has the wanted axes, and others once."""
    for piece in pieces:
        extra = [i for i, axis in enumerate(piece.axes) if axis is not None and axis not in axes]
        once = all(piece.axes.count(piece.axes[i]) == 1 for i in extra)
        if once and (found := piece.reduced(how, extra).arranged(axes, shape)):
            return found
    return None


def _computes(value: Expr) -> bool:
    """Whether an expression does more than move entries."""
    arithmetic = (
        ops.reduce,
        ops.mean_of_known,
        ops.reweighed,
        ops.outer_estimate,
        ops.times,
        ops.combine,
        ops.rebalanced,
    )
    return any(isinstance(node, Apply) and node.op in arithmetic for node in ordered([value]))


def _obstacle(had: Shape, axes: Axes | str, shape: Shape, follow: Follower) -> str:
    if isinstance(axes, str):
        return axes
    if follow.refusal:
        return follow.refusal
    if follow.regrouped:
        return "it is kept by row or column, and an axis is split or merged"
    if had == shape:
        return "it cannot be merged or shared out along the stacked axis"
    return f"its shape {had} cannot become {shape}"
