"""Find the source of every array in the new state."""

from collections.abc import Sequence

from graftax._core.state.slots import Count, Global, Hyperparams, Slot
from graftax.surgery._anatomy import Anatomy, Cells, Unit
from graftax.surgery._origins import Old, Origin
from graftax.surgery._pairing import Pairing
from graftax.surgery._placement import is_key
from graftax.surgery._slots import SlotMatcher
from graftax.surgery._sources import Argument, Derived, Source, Step


class Matching:
    """The old state's arrays, assigned to the new state's.

    Args:
        old: The old state.
        new: The new state.
        origins: Where each new parameter comes from.
        by_fields: The old state has no types.
        same_optimizer: Whether the optimizer is the old one, or None to judge by the structure.

    Attributes:
        sources: The source of each new array.
        obstacles: Why some old arrays that had an heir could not be given to it.
        partly_new: The new units whose bias correction is too old for some entries.
        kept_hyperparams: Whether the old state's hyperparameters go on.
    """

    def __init__(
        self,
        old: Anatomy,
        new: Anatomy,
        origins: Sequence[Origin | None],
        *,
        by_fields: bool,
        same_optimizer: bool | None,
    ) -> None:
        self.old, self.new, self._origins = old, new, origins
        self.sources: list[Source] = [None] * len(new.shapes)
        self.pairing = Pairing(old.units, new.units, by_fields=by_fields)
        slots = SlotMatcher(old, new, origins, self.pairing, self.sources)
        self.obstacles, self.partly_new = slots.obstacles, slots.partly_new
        self._step = next(filter(None, (unit.counter() for unit in old.units)), None)
        self.kept_hyperparams = self._alike() if same_optimizer is None else same_optimizer
        for unit in new.units:
            giver = slots.match(unit)
            if self._loses_history(unit, giver):
                self._restart(unit)
            else:
                self._match_others(unit, giver)
        self._join_spans()
        self._keep_scales()

    def used(self) -> set[int]:
        """The old arrays that go into the new state."""
        used = {source for source in self.sources if type(source) is int}
        for source in self.sources:
            if isinstance(source, Derived):
                used.update(*(piece.sources for piece in source.pieces))
            elif isinstance(source, Argument):
                used.add(source.old)
        return used

    def recodes(self, number: int) -> bool:
        """Whether a new array that has a source must be decoded from it, or encoded."""
        source = self.sources[number]
        if number in self.new.scales:
            return source is not None and self.sources[self.new.scales[number]] is None
        return type(source) is int and source in self.old.scales

    def _keep_scales(self) -> None:
        old, new = self.old, self.new
        for codes, scales in new.scales.items():
            source = self.sources[codes]
            if type(source) is int and source in old.scales:
                same = old.leaf(source).dtype == new.leaf(codes).dtype
                if same and old.shapes[old.scales[source]] == new.shapes[scales]:
                    self.sources[scales] = old.scales[source]

    def _alike(self) -> bool:
        def outline(anatomy: Anatomy) -> set[object]:
            return {
                (unit.keys, self.pairing.family[unit], *_hyperparam_names(unit))
                for unit in anatomy.units
                if unit.params or any(unit.others.values())
            }

        return outline(self.old) == outline(self.new)

    def _loses_history(self, unit: Unit, giver: Unit | None) -> bool:
        if not any(unit.slot(field).history for field in unit.slots):
            return False
        origins = [self._origins[param] for param in unit.params]
        kept = sorted(origin.param for origin in origins if type(origin) is Old)
        if giver and len(kept) == len(origins) and kept == sorted(giver.params):
            return False
        for cells in giver.slots.values() if giver else ():
            for number in (number for parts in cells.values() for number in parts.values()):
                self.obstacles[number] = "it is a history of all parameters together"
        return bool(origins)

    def _restart(self, unit: Unit) -> None:
        for cells in unit.slots.values():
            for parts in cells.values():
                for number in parts.values():
                    self.sources[number] = None

    def _match_others(self, unit: Unit, giver: Unit | None) -> None:
        kin = giver and self.pairing.family[giver] == self.pairing.family[unit]
        namesake = giver if kin else self.pairing.namesake(unit)
        all_new = bool(unit.params) and giver is None
        for field, cells in unit.others.items():
            kind = unit.fields[field]
            theirs = namesake.others.get(field, {}) if namesake else {}
            if isinstance(kind, Count):
                self._match_count(kind, cells, theirs, giver, all_new)
            elif isinstance(kind, Hyperparams):
                # A scheduled value is only a record of the last update.
                keys = cells if self.kept_hyperparams else self._scheduled(unit, cells)
                self._hand_over({key: cells[key] for key in keys}, theirs)
            elif isinstance(kind, Slot):
                # A scalar, such as an average of a measurement, has nothing to follow.
                unchanged = self._params_unchanged()
                self._hand_over(
                    {key: n for key, n in cells.items() if unchanged or not self.new.shapes[n]},
                    theirs,
                )
            elif field in unit.init_only:
                for key in cells.keys() & theirs.keys():
                    self.sources[cells[key]] = Argument(theirs[key])
            elif isinstance(kind, Global) and not (all_new and kind.learned):
                self._hand_over(cells, theirs)

    def _match_count(
        self, kind: Count, cells: Cells, theirs: Cells, giver: Unit | None, all_new: bool
    ) -> None:
        if all_new and kind.restarts:
            return
        step = (giver and giver.counter()) or self._step
        for key, number in cells.items():
            if key in theirs:
                self.sources[number] = theirs[key]
            elif step:
                self.sources[number] = Step(step[0], kind.start - step[1].start)

    def _hand_over(self, cells: Cells, theirs: Cells) -> None:
        for key, number in cells.items():
            if key in theirs:
                have, want = self.old.shapes[theirs[key]], self.new.shapes[number]
                # A PRNG key may have been saved as its integers.
                if have == want or (is_key(self.new.leaf(number).dtype) and have[:-1] == want):
                    self.sources[number] = theirs[key]
                else:
                    self.obstacles[theirs[key]] = f"its shape {have} cannot become {want}"

    def _scheduled(self, unit: Unit, cells: Cells) -> list[tuple[str, ...]]:
        below = {
            other.keys[len(unit.keys) :][1:2]
            for other in self.new.units
            if other.keys[: len(unit.keys) + 1] == (*unit.keys, "hyperparams_states")
        }
        return [key for key in cells if key in below]

    def _params_unchanged(self) -> bool:
        plain = [origin.param if type(origin) is Old else None for origin in self._origins]
        return plain == list(range(len(self.old.model.shapes)))

    def _join_spans(self) -> None:
        """Keep a vector or a stack as it is, where each of its spans would be."""
        for vector, numbers in self.new.shares.items():
            found = [self.old.spans.get(s) for n in numbers if type(s := self.sources[n]) is int]
            olds = {span and span.vector for span in found}
            starts = [span and span.start for span in found]
            if len(olds) == 1 and starts == [self.new.spans[n].start for n in numbers]:
                source = olds.pop()
                if source is not None and self.old.shapes[source] == self.new.shapes[vector]:
                    self.sources[vector] = source


def _hyperparam_names(unit: Unit) -> list[frozenset[object]]:
    fields = (field for field, kind in unit.fields.items() if isinstance(kind, Hyperparams))
    return [frozenset(unit.others[field]) for field in fields]
