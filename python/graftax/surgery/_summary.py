"""Put a migration into words."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graftax._core.numerics import byte_size
from graftax._core.state.slots import Hyperparams
from graftax.surgery._anatomy import Anatomy
from graftax.surgery._losses import gathered
from graftax.surgery._matching import Matching
from graftax.surgery._problems import Problems
from graftax.surgery._report import Report, grouped, show_bytes
from graftax.surgery._sources import ZEROS, Argument, Derived, Step

_ACTIONS = ("kept", "moved", "resized", "converted", "fresh", "dropped")
_GROUPS_SHOWN = 8


class _Entry(NamedTuple):
    path: str
    size: int
    detail: str


class Summary:
    """Each array of a migration under its action. Paths are only worked out on request."""

    def __init__(
        self,
        matching: Matching,
        dropped: Sequence[int],
        problems: Problems,
        by_fields: bool,
        guessed_optimizer: bool,
    ) -> None:
        self._matching, self._dropped = matching, dropped
        notes = [f"Let pass by strict=False. {line}" for line in problems.lines()]
        if by_fields:
            notes.append(
                "The state has no types, so its fields were matched by name. Pass old_tx to have "
                "the optimizer checked."
            )
        kinds = (kind for unit in matching.new.units for kind in unit.fields.values())
        if any(isinstance(kind, Hyperparams) for kind in kinds):
            if not matching.kept_hyperparams:
                notes.append("The optimizer changed, so hyperparameters come from tx.")
            elif guessed_optimizer:
                notes.append(
                    "Hyperparameters keep their values. To take those of tx, pass the optimizer "
                    "that made the state as old_tx."
                )
        self.notes = (*notes, *self._open_windows())

    def _open_windows(self) -> Iterator[str]:
        matching = self._matching
        for unit in matching.new.units:
            for field, cells in unit.slots.items():
                old = matching.pairing.namesake(unit) if unit.slot(field).window else None
                count = gathered(matching.old, old, unit.slot(field)) if old else 0
                sources = (matching.sources[n] for parts in cells.values() for n in parts.values())
                if count != 0 and any(s is None or getattr(s, "needs_fresh", 0) for s in sources):
                    missed = "the micro-steps so far" if count is None else f"{count} micro-steps"
                    yield (
                        f"{unit.name} {'may be' if count is None else 'is'} partway through an "
                        f"accumulation window. New entries missed {missed}, so their next update "
                        "has only part of their gradient. Migrate at a window's end to avoid that."
                    )

    @functools.cached_property
    def _entries(self) -> dict[str, list[_Entry]]:
        old, new = self._matching.old, self._matching.new
        entries: dict[str, list[_Entry]] = {action: [] for action in _ACTIONS}
        codes = {scales: number for number, scales in new.scales.items()}
        for number in range(len(new.shapes)):
            if number not in new.shares:
                action, detail = self._action(codes.get(number, number))
                entries[action].append(_entry(new, number, detail))
        dropped = [*self._dropped, *(old.scales[n] for n in self._dropped if n in old.scales)]
        entries["dropped"] = [_entry(old, number, "") for number in dropped]
        return entries

    def _action(self, number: int) -> tuple[str, str]:
        old, new, source = self._matching.old, self._matching.new, self._matching.sources[number]
        if isinstance(source, Step):
            return "converted", "goes on from the old step"
        if isinstance(source, Argument):
            return "kept", "unless tx has another value"
        if isinstance(source, Derived):
            firsts = sorted(source.pieces[0].sources - {ZEROS})
            if not firsts:
                return "fresh", ""
            if source.donors or source.summary:
                return "converted", f"from {old.paths[firsts[0]]}"
            return "resized", f"{old.shapes[firsts[0]]} to {new.shapes[number]}"
        if not isinstance(source, int):
            return "fresh", ""
        had, has = old.leaf(source).dtype, new.leaf(number).dtype
        if had != has:
            return "converted", f"{had} to {has}"
        if old.paths[source] == new.paths[number]:
            return "kept", ""
        return "moved", f"from {old.paths[source]}"

    def paths(self, action: str) -> tuple[str, ...]:
        """The paths under one action."""
        return tuple(entry.path for entry in self._entries[action])

    def report(self) -> Report:
        """The count, bytes and grouped paths of each action."""
        rows = []
        for action, entries in self._entries.items():
            size = show_bytes(sum(entry.size for entry in entries))
            groups = grouped(entry.path for entry in entries)
            groups.sort(key=lambda group: -sum(entries[i].size for i in group[1]))
            lines = [
                f"{pattern}  {_joined([entries[i].detail for i in members])}".rstrip()
                for pattern, members in groups[:_GROUPS_SHOWN]
            ]
            if rest := sum(len(members) for _, members in groups[_GROUPS_SHOWN:]):
                lines.append(f"and {rest:,} more")
            rows.append([action, f"{len(entries):,}", size, "".join(lines[:1])])
            rows += (["", "", "", line] for line in lines[1:])
        return Report("Migration plan", ["", "arrays", "bytes", "paths"], rows, self.notes)


def _entry(anatomy: Anatomy, number: int, detail: str) -> _Entry:
    size = byte_size(anatomy.shapes[number], anatomy.leaf(number).dtype)
    return _Entry(anatomy.paths[number], size, detail)


def _joined(details: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(filter(None, details)))
    if all(detail.startswith("from ") for detail in distinct):
        distinct = [pattern for pattern, _ in grouped(distinct)]
    return "; ".join(distinct[:2]) + ("; …" if len(distinct) > 2 else "")
