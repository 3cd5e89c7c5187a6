"""Find the learned state that a migration would lose, and say which edit would mend that."""

from collections.abc import Iterator
from typing import Any

import jax

from graftax._core.state.slots import Global, Slot
from graftax._native import nearest_paths
from graftax.surgery._anatomy import Anatomy, Unit
from graftax.surgery._lineage import Lineage
from graftax.surgery._matching import Matching
from graftax.surgery._problems import Problems


def known_value(leaf: Any) -> int | None:
    """The value of an integer scalar, unless it is traced or only a shape."""
    return None if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) else int(leaf)


def gathered(anatomy: Anatomy, unit: Unit, slot: Slot) -> int | None:
    """How many gradients a slot with a `window` holds, if that is known."""
    cells = unit.others.get(slot.window or "", {})
    return known_value(anatomy.leaves[cells[()]]) if () in cells else None


class Losses:
    """Judges each old array that has no part in the new state.

    Attributes:
        dropped: The numbers of those arrays.
    """

    def __init__(self, matching: Matching, lineage: Lineage, problems: Problems) -> None:
        self._matching, self._lineage, self._problems = matching, lineage, problems
        self._old, self._used = matching.old, matching.used()
        self._suggested = False
        self.dropped: list[int] = []
        for unit in self._old.units:
            for field, param, number in self._unused(unit):
                if param is None:
                    self._judge_other(unit, field, number)
                else:
                    self._judge_slot(unit, field, param, number)

    def _unused(self, unit: Unit) -> Iterator[tuple[str, int | None, int]]:
        for field, cells in unit.slots.items():
            for param, parts in cells.items():
                for part, number in parts.items():
                    if (
                        number not in self._used
                        and self._old.axes(unit, field, param, part) is not None
                    ):
                        yield field, param, number
        for field, parts in unit.others.items():
            yield from ((field, None, n) for n in parts.values() if n not in self._used)

    def _released(self, param: int, field: str) -> bool:
        lineage = self._lineage
        return param in lineage.released or field in lineage.released_fields.get(param, ())

    def _judge_other(self, unit: Unit, field: str, number: int) -> None:
        self.dropped.append(number)
        kind = unit.fields[field]
        if not (isinstance(kind, Global | Slot) and kind.learned):
            return
        params = unit.params or range(len(self._old.model.shapes))
        if all(self._released(param, field) for param in params):
            return
        path = repr(self._old.paths[number])
        if isinstance(kind, Slot):
            problem = "State that matches no parameter of old_params cannot follow a change"
            fix = "Pass the parameters that the state was made for, or Reset('**')."
            self._problems.add(problem, path, fix)
        elif not any(
            n in self._matching.obstacles
            for c in unit.slots.values()
            for p in c.values()
            for n in p.values()
        ):
            self._no_heir(unit, field, number, path, "**")

    def _judge_slot(self, unit: Unit, field: str, param: int, number: int) -> None:
        self.dropped.append(number)
        slot, lineage = unit.slot(field), self._lineage
        if not slot.learned or self._released(param, field) or param in lineage.refused:
            return
        if slot.window and gathered(self._old, unit, slot) == 0:
            return
        path = self._old.model.paths[param]
        if param not in lineage.stranded:
            self._no_heir(unit, field, number, repr(path), path)
            return
        now = lineage.stranded[param]
        subject = repr(path) if now == path else f"{path!r} (renamed to {now!r})"
        self._problems.add("new_params lacks parameters that have state", subject, self._mend(now))

    def _mend(self, path: str) -> str:
        # Only the first fix is shown, and each search reads every new path.
        if self._suggested:
            return ""
        self._suggested = True
        pairs = zip(self._matching.new.model.paths, self._lineage.origins, strict=True)
        free = [new for new, origin in pairs if origin is None]
        near = nearest_paths(tuple(path.split("/")), free, 1) or free[:1] or ["..."]
        return f"Pass Rename({path!r}, {near[0]!r}) if it moved, or Drop({path!r})."

    def _no_heir(self, unit: Unit, field: str, number: int, subject: str, pattern: str) -> None:
        matching = self._matching
        what = f"{unit.name or 'The state'}.{field}".rstrip(".")
        drop = f"Drop({pattern!r}, fields={field!r})" if field else f"Drop({pattern!r})"
        if number in matching.obstacles:
            reason = matching.obstacles[number]
            if "history" in reason:
                self._problems.add(
                    f"{unit.name} cannot go on, as {reason}",
                    subject,
                    "Pass Reset('**') to start it again.",
                )
            else:
                fix = f"Check old_params, or pass Reset({pattern!r}) to start it again."
                self._problems.add(f"{what} cannot be converted", f"{subject} ({reason})", fix)
        elif unit in matching.pairing.ambiguous:
            problem = f"It is ambiguous which {unit.name or 'state'} of tx should take over"
            fix = f"Give the links the same names with named_chain in both, or pass {drop}."
            self._problems.add(problem, subject, fix)
        else:
            problem = f"The optimizer changes, and nothing in it can hold {what} for"
            self._problems.add(problem, subject, f"Pass {drop} to let that go; patterns work too.")
