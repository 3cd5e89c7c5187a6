"""Moments that go on in another class, under another decay, or with another count."""

import dataclasses
import functools

from graftax._core.state.slots import Slot
from graftax._layout.layout import Layout, Unit
from graftax.surgery.plan import forecast
from graftax.surgery.plan.pieces import Piece
from graftax.surgery.plan.sheet import Number, Sheet
from graftax.surgery.run import ops
from graftax.surgery.run.program import Apply, Check, Const, Expr


def follows_normaliser(layout: Layout, unit: Unit, param: int) -> bool:
    """Whether an earlier link of its chain divides a parameter's gradient by a size of its own."""
    for other in layout.units[: layout.units.index(unit)]:
        pairs = enumerate(zip(other.keys, unit.keys, strict=False))
        fork = next((i for i, (a, b) in pairs if a != b), None)
        side_by_side = fork is None or unit.keys[:fork][-1:] == ("inner_states",)
        divides = any(not s.signed and s.learned for s in map(other.slot, other.slots))
        if divides and not side_by_side and other.holds(param):
            return True
    return False


def slot_in_place(layout: Layout, unit: Unit, field: str, param: int) -> Slot:
    """A slot's declaration. Behind a normaliser, it gathers updates and not gradients."""
    slot = unit.slot(field)
    return (
        dataclasses.replace(slot, degree=0)
        if slot.degree and follows_normaliser(layout, unit, param)
        else slot
    )


def _sees_gradients(layout: Layout, unit: Unit, param: int) -> bool:
    # A momentum that ends a chain comes after the learning rate.
    late = unit.ends_chain and len(unit.slots) == 1
    return not (late or follows_normaliser(layout, unit, param))


def _holds(slot: Slot) -> tuple[str, str | None]:
    """What `ops.reweighed` calls a slot's contents, and the name of its decay."""
    if slot.debiased_by:
        return "biased", slot.debiased_by
    return ("sum", slot.summed_by) if slot.summed_by else ("mean", None)


def _differ(a: Number, b: Number) -> bool:
    if a.assumed or b.assumed or a.expr == b.expr:
        return False
    return a.value is None or a.value != b.value


class Conversions:
    """Finds the old slot that a new one can be computed from, and the factor between the two."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._known: dict[tuple[Unit, str, Unit, str], bool] = {}

    def donor(self, unit: Unit, quantity: str | None, old: int, param: int) -> Unit | None:
        """An old unit of another class with a quantity, or any, that `unit` can go on with."""
        sheet = self._sheet
        if quantity is None:
            slots = sorted(map(unit.slot, unit.slots), key=lambda slot: slot.signed)
            donors = (self.donor(unit, slot.mean_of, old, param) for slot in slots if slot.mean_of)
            return next(filter(None, donors), None)
        found = sheet.pairing.donor(unit, quantity, old, param)
        if found and quantity == "gradient":
            # An old first moment over a fresh second one would step up to 30 times too far.
            sizes = (s for s in map(unit.slot, unit.slots) if s.learned and not s.signed)
            whole = all(s.mean_of and self.donor(unit, s.mean_of, old, param) for s in sizes)
            alike = _sees_gradients(sheet.old, found, old) and _sees_gradients(
                sheet.new, unit, param
            )
            return found if whole and alike else None
        return found

    def needed(self, holder: Unit, unit: Unit) -> bool:
        """Whether any slot of a unit of the same class must be converted."""
        shared = (field for field in unit.slots if field in holder.slots)
        return self.counts_differ(holder, unit) or any(
            self._changes(holder, f, unit, f) for f in shared
        )

    def counts_differ(self, giver: Unit, unit: Unit) -> bool:
        """Whether a unit is known to go on with another count than one of its givers had."""
        had, has = (self._sheet.count(side).value for side in (giver, unit))
        return bool(giver.counter() and unit.counter()) and None not in (had, has) and had != has

    def _changes(self, giver: Unit, name: str, unit: Unit, field: str) -> bool:
        if (key := (giver, name, unit, field)) not in self._known:
            self._known[key] = self._change(*key)
        return self._known[key]

    def _change(self, giver: Unit, name: str, unit: Unit, field: str) -> bool:
        """Whether the two slots would hold different numbers after the same gradients."""
        sheet = self._sheet
        (had, b), (has, new_b) = _holds(giver.slot(name)), _holds(unit.slot(field))
        if sheet.pairing.family[giver] != sheet.pairing.family[unit]:
            for side, decay, holds in (giver, b, had), (unit, new_b, has):
                if decay and (found := sheet.decay(side, decay)).assumed:
                    count = sheet.count(side).expr if holds == "biased" else Const(0)
                    sheet.checks.append(
                        Check(forecast.assumed, (count,), (side.title, decay, found.value))
                    )
            return bool(b or new_b)
        if not (b and new_b):
            return False
        ages_change = (
            has == "biased"
            and not unit.births
            and (giver.births or self.counts_differ(giver, unit))
        )
        return bool(ages_change) or _differ(sheet.decay(giver, b), sheet.decay(unit, new_b))

    def converted(
        self, piece: Piece, giver: Unit, name: str, unit: Unit, field: str, old: int
    ) -> Piece:
        """An old array, as the new unit would have gathered it."""
        if not self._changes(giver, name, unit, field):
            return piece
        sheet = self._sheet
        (had, b), (has, new_b) = _holds(giver.slot(name)), _holds(unit.slot(field))
        before, after = (
            sheet.decay(u, d) if d else Number(Const(0.0), 0)
            for u, d in ((giver, b), (unit, new_b))
        )
        if before.assumed and sheet.pairing.family[giver] == sheet.pairing.family[unit]:
            before = after
        age = self._age(giver, old, piece)
        new_age = age if unit.births and giver.counter() else sheet.count(unit).expr
        return piece.revalued(ops.reweighed, had, has, by=[before.expr, age, after.expr, new_age])

    def _age(self, giver: Unit, old: int, piece: Piece) -> Expr:
        """The number of updates that each entry of an old array has seen."""
        sheet, count = self._sheet, self._sheet.count(giver).expr
        if not giver.births:
            return count
        born: list[Expr] = []
        for number, axes in sheet.old.in_use(giver, giver.births, old).values():
            shape = tuple(
                n if a in tuple(axes) else 1 for a, n in zip(piece.axes, piece.shape, strict=True)
            )
            born.append(Apply(ops.reshape, (sheet.read(number),), (shape,)))
        latest = functools.reduce(lambda a, b: Apply(ops.combine, (a, b), ("maximum",)), born)
        return Apply(ops.combine, (count, latest), ("subtract",))
