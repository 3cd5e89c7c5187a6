"""Find the source of every array in the new state's slots."""

import collections
import functools
from collections.abc import Sequence

from graftax._core.state.components import Keys
from graftax._core.state.per_axis import square_per_axis
from graftax.surgery._anatomy import Anatomy, Unit
from graftax.surgery._origins import Changed, Old, Origin, Picked, Stacked
from graftax.surgery._pairing import Pairing
from graftax.surgery._pieces import Piece, arranged, carried, expanded, old_piece, squeezed
from graftax.surgery._sources import ZEROS, Derived, Newborn, Source


class SlotMatcher:
    """Fills in `sources` for the slots, unit by unit.

    Attributes:
        obstacles: Why an old array that had an heir could not be given to it.
        partly_new: The new units in which a slot has new entries.
    """

    def __init__(
        self,
        old: Anatomy,
        new: Anatomy,
        origins: Sequence[Origin | None],
        pairing: Pairing,
        sources: list[Source],
    ) -> None:
        self._old, self._new, self._origins, self._pairing = old, new, origins, pairing
        self._sources = sources
        self.obstacles: dict[int, str] = {}
        self.partly_new: set[Unit] = set()

    def match(self, unit: Unit) -> Unit | None:
        """Match one unit's slots, and return the old unit that gives it the most."""
        givers: collections.Counter[Unit] = collections.Counter()
        for param in unit.params:
            origin = self._origins[param]
            if type(origin) is Old:
                holder = self._pairing.holder(unit, origin.param, param)
                if holder and self._keep(holder, origin.param, unit, param):
                    givers[holder] += 1
                    continue
            for field, cells in unit.slots.items():
                for part, number in cells.get(param, {}).items():
                    self._sources[number] = self._derive(unit, field, param, part, givers)
        return givers.most_common(1)[0][0] if givers else None

    def _keep(self, holder: Unit, old_param: int, unit: Unit, param: int) -> bool:
        """Hand over a parameter's arrays as they are, if every one of them fits."""
        found = []
        for field, cells in unit.slots.items():
            theirs = holder.slots.get(field, {}).get(old_param, {})
            for part, number in cells.get(param, {}).items():
                if part not in theirs or self._old.shapes[theirs[part]] != self._new.shapes[number]:
                    return False
                found.append((number, theirs[part]))
        for number, source in found:
            self._sources[number] = source
        return True

    def _derive(
        self, unit: Unit, field: str, param: int, part: Keys, givers: collections.Counter[Unit]
    ) -> Source:
        slot, origin = unit.slot(field), self._origins[param]
        number = unit.slots[field][param][part]
        shape, axes = self._new.shapes[number], self._new.axes(unit, field, param, part)
        if axes is None:
            return None
        summary = "mean" if slot.mean_of else slot.summary
        donors: dict[int, tuple[Unit, str]] = {}
        offered: dict[int, Unit] = {}
        start = functools.partial(self._offer, unit, field, param, part, donors, offered)
        pieces = carried(origin, start, summary)

        if slot.derived:
            intact = [p for p in pieces if p.untouched and (p.axes, p.shape) == (axes, shape)]
            return next(iter(intact[0].sources)) if intact and not _changes_rank(origin) else None
        if isinstance(axes, str):
            self.obstacles.update(dict.fromkeys(offered, axes))
            pieces, axes = [], ()
        direct = [p for piece in pieces if (p := arranged(piece, axes)) and p.shape == shape]
        full = self._new.model.shapes[param]
        # Along a stacked axis, one piece of a summary may know what the others do not.
        pooled = summary in ("max", "min") or (
            summary and len(pieces) > 1 and len(axes) == len(full)
        )
        if slot.axes is square_per_axis or (direct and not (pooled and _changes_rank(origin))):
            pieces, summary = direct[:1], None
        elif summary is None or any(a is None and n > 1 for a, n in zip(axes, shape, strict=False)):
            pieces = []
        elif slot.mean_of:
            pieces = carried(origin, lambda old, no: expanded(start(old, no), old.shape), summary)
            pieces = [piece for piece in pieces if piece.axes == tuple(range(len(full)))]
        else:
            pieces = [piece for piece in map(squeezed, pieces) if None not in piece.axes]

        used = frozenset().union(*(piece.sources for piece in pieces))
        givers.update({offered[source] for source in used if source in offered})
        for source in offered.keys() - used - {ZEROS}:
            had = self._old.shapes[source]
            merged = "it cannot be merged or shared out along the stacked axis"
            self.obstacles.setdefault(
                source, merged if had == shape else f"its shape {had} cannot become {shape}"
            )
        if not pieces or any(piece.has_new for piece in pieces):
            self.partly_new.update([unit] if slot.debiased_by else [])
        if not pieces:
            return Newborn(unit, shape) if slot.births else None
        if summary is None and pieces[0].untouched and not donors and ZEROS not in used:
            return next(iter(used))
        return Derived(pieces, unit, field, axes, shape, full, summary, donors)

    def _offer(
        self,
        unit: Unit,
        field: str,
        param: int,
        part: Keys,
        donors: dict[int, tuple[Unit, str]],
        offered: dict[int, Unit],
        old: Old,
        dropped: frozenset[str],
    ) -> list[Piece]:
        """The arrays that one old parameter has for a new array. Records whose they are."""
        slot = unit.slot(field)
        holder = giver = self._pairing.holder(unit, old.param, param)
        quantity = slot.mean_of or (slot.births and _first_quantity(unit))
        if holder is None and quantity:
            giver = self._pairing.donor(unit, quantity, old.param, param)
        if giver is None:
            return []
        if slot.births and field not in giver.slots:
            # Until now, every entry was as old as the counter.
            vectors = [old_piece(ZEROS, (axis,), (size,)) for axis, size in enumerate(old.shape)]
            return vectors or [old_piece(ZEROS, (), ())]
        frame = field if slot.derived else slot.basis
        if frame and len(old.shape) == len(self._new.model.shapes[param]):
            had, has = (
                _in_use(self._old, giver, frame, old.param),
                _in_use(self._new, unit, frame, param),
            )
            # A factor may depend on how many there are.
            if had != has if slot.derived else had - has:
                reason = f"it is in the coordinates of {frame} that are let go"
                self.obstacles.update(dict.fromkeys(giver.slots[field][old.param].values(), reason))
                return []
        pieces, by_axis = [], slot.summary in ("max", "min") or slot.axes is square_per_axis
        for name, cells in giver.slots.items():
            same = giver.slot(name).mean_of == slot.mean_of if slot.mean_of else name == field
            for own, number in cells.get(old.param, {}).items() if same else ():
                fits = own[:-1] == part[:-1] if by_axis else own == part
                axes = self._old.axes(giver, name, old.param, own)
                if name in dropped or axes is None:
                    continue
                offered[number] = giver
                if isinstance(axes, str):
                    self.obstacles[number] = axes
                elif fits:
                    pieces.append(old_piece(number, axes, self._old.shapes[number]))
                    if holder is None:
                        donors[number] = giver, name
        return pieces


def _in_use(state: Anatomy, unit: Unit, field: str, param: int) -> set[Keys]:
    """The parts of a parameter's slot that are no placeholders."""
    parts = unit.slots[field].get(param, {})
    return {part for part in parts if state.axes(unit, field, param, part) is not None}


def _first_quantity(unit: Unit) -> str | None:
    return next(filter(None, (unit.slot(field).mean_of for field in unit.slots)), None)


def _changes_rank(origin: Origin | None) -> bool:
    if isinstance(origin, Picked | Stacked):
        return True
    return isinstance(origin, Changed) and _changes_rank(origin.source)
