"""Apply edits to the old parameters' paths, to find the origin of each new parameter."""

import collections
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graftax._core.errors import first_few
from graftax._core.state.slots import Shape
from graftax._native import Ledger, nearest_paths
from graftax.surgery import _edits as edits
from graftax.surgery._errors import SurgeryError
from graftax.surgery._model import Model
from graftax.surgery._origins import (
    Old,
    Origin,
    Picked,
    Resized,
    Stacked,
    Taken,
    Without,
    ancestors,
    settle,
)
from graftax.surgery._problems import Problems

_WILDCARD = re.compile(r"\*\*?")


class Lineage:
    """What became of the old parameters.

    Attributes:
        origins: For each new parameter, its origin, or None if it starts fresh.
        released: The old parameters whose whole state the caller let go.
        released_fields: For other old parameters, the fields that the caller let go.
        stranded: Where old parameters ended up that the new model has no place for.
        refused: The old parameters whose loss is on record as a problem already.
    """

    def __init__(self, old: Model, new: Model, steps: Sequence[Any], problems: Problems) -> None:
        self._ledger = Ledger(old.tree)
        self._entries: dict[int, Origin | None] = {i: Old(i, s) for i, s in enumerate(old.shapes)}
        self._shapes = dict(enumerate(old.shapes))
        self._made_by: dict[int, edits.Edit] = {}
        self._problems = problems
        self.released: set[int] = set()
        self.released_fields: dict[int, frozenset[str]] = collections.defaultdict(frozenset)
        self.refused: set[int] = set()
        self.stranded: dict[int, str] = {}
        for edit in steps:
            self._apply(edit)
        try:
            matches = self._ledger.match(new.tree)
        except ValueError as error:
            raise SurgeryError(str(error)) from None
        self.origins = [self._finish(entry, new, j) for j, entry in enumerate(matches)]
        self._note_leftovers(set(self._ledger.live()) - set(matches), new)

    def _apply(self, edit: Any) -> None:
        if not isinstance(edit, edits.Edit):
            raise TypeError(
                f"An edit must be one of gx.surgery's, such as Rename(old, new), but got a "
                f"{type(edit).__name__}. Unpack a list with *, and pass old_tx by keyword."
            )
        pattern = edit.target
        try:
            if found := self._ledger.select(pattern):
                getattr(self, f"_{type(edit).__name__.lower()}")(edit, found)
                return
        except ValueError as error:
            raise SurgeryError(f"{edit!r}: {error}") from None
        near = nearest_paths(pattern, list(map(self._ledger.path, self._ledger.live())))
        hint = f" The nearest are {first_few(list(map(repr, near)))}." if near else ""
        fix = f"Edits apply in order, to the paths of old_params.{hint}"
        self._problems.add("An edit matches no parameter", repr(edit), fix)

    def _set(self, entry: int, origin: Origin | None, shape: Shape, edit: edits.Edit) -> None:
        self._entries[entry], self._shapes[entry], self._made_by[entry] = origin, shape, edit

    def _rename(self, edit: edits.Rename, found: list[int]) -> None:
        self._ledger.rename(edit.old, edit.new)

    def _copy(self, edit: edits.Copy, found: list[int]) -> None:
        for source, entry in self._ledger.copy(edit.old, edit.new):
            self._set(entry, self._entries[source], self._shapes[source], edit)

    def _resize(self, edit: edits.Resize, found: list[int]) -> None:
        for entry in found:
            if origin := self._entries[entry]:
                self._entries[entry] = Resized(origin, origin.shape)

    def _take(self, edit: edits.Take, found: list[int]) -> None:
        indices = _indices(edit.indices)
        for entry in found:
            axis, size = self._axis(entry, edit.axis)
            self._check_range(entry, indices, -1, size)
            self._gather(entry, indices, axis)

    def _reset(self, edit: edits.Reset, found: list[int]) -> None:
        for entry in found:
            if edit.rows is None:
                self.released.update(ancestors(self._entries[entry]))
                self._entries[entry] = None
                continue
            _, size = self._axis(entry, 0)
            rows = np.arange(size)[edit.rows] if isinstance(edit.rows, slice) else _array(edit.rows)
            if rows.dtype != bool:
                rows = _indices(rows.reshape(-1))
                self._check_range(entry, rows, 0, size)
                rows = (
                    jnp.isin(np.arange(size), rows) if _traced(rows) else np.isin(range(size), rows)
                )
            elif rows.shape != (size,):
                raise ValueError(f"{self._name(entry)} has {size} rows, not {rows.shape}.")
            self._gather(entry, (jnp if _traced(rows) else np).where(rows, -1, np.arange(size)), 0)

    def _drop(self, edit: edits.Drop, found: list[int]) -> None:
        if edit.fields is None:
            self.released.update(i for entry in found for i in ancestors(self._entries[entry]))
            self._ledger.remove(found)
            return
        fields = frozenset([edit.fields] if isinstance(edit.fields, str) else edit.fields)
        for entry in found:
            if origin := self._entries[entry]:
                self._entries[entry] = Without(origin, origin.shape, fields)
                for param in ancestors(origin):
                    self.released_fields[param] |= fields

    def _stack(self, edit: edits.Stack, found: list[int]) -> None:
        taken = len(_WILDCARD.findall(edit.into))
        groups: dict[str, dict[Any, dict[Any, int]]] = collections.defaultdict(dict)
        for entry, captures, below in self._ledger.captures(edit.pattern):
            if len(captures) <= taken:
                raise ValueError("the pattern needs a wildcard for the index, as in 'layer_*'.")
            order = tuple(map(_numeric_order, captures[taken:]))
            groups[_filled(edit.into, captures)].setdefault(below, {})[order] = entry
        self._ledger.remove(found)
        for into, leaves in groups.items():
            layers = sorted({order for members in leaves.values() for order in members})
            for below, members in leaves.items():
                if len(members) != len(layers):
                    example = self._name(next(iter(members.values())))
                    raise ValueError(
                        f"only {len(members)} of the {len(layers)} matches have a parameter like "
                        f"{example}. Narrow the pattern, or Rename or Drop it first."
                    )
                sources = tuple(self._entries[members[order]] for order in layers)
                shape = (len(layers), *self._shapes[members[layers[0]]])
                origin = Stacked(sources, shape) if any(sources) else None
                self._set(self._ledger.add("/".join((into, *below))), origin, shape, edit)

    def _unstack(self, edit: edits.Unstack, found: list[int]) -> None:
        captured = self._ledger.captures(edit.path)
        self._ledger.remove(found)
        for entry, captures, below in captured:
            wildcards = len(_WILDCARD.findall(edit.into))
            into = edit.into if wildcards > len(captures) else f"{edit.into}/*"
            origin, shape = self._entries[entry], self._shapes[entry][1:]
            for k in range(self._axis(entry, 0)[1]):
                path = "/".join((_filled(into, [*captures[:wildcards], str(k)]), *below))
                self._set(self._ledger.add(path), origin and Picked(origin, shape, k), shape, edit)

    def _gather(self, entry: int, indices: Any, axis: int) -> None:
        origin, old = self._entries[entry], self._shapes[entry]
        self._shapes[entry] = shape = (*old[:axis], len(indices), *old[axis + 1 :])
        self._entries[entry] = origin and Taken(origin, shape, indices, axis)

    def _axis(self, entry: int, axis: int) -> tuple[int, int]:
        shape = self._shapes[entry]
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{self._name(entry)} has shape {shape}, so it has no axis {axis}.")
        return axis % len(shape), shape[axis]

    def _check_range(self, entry: int, indices: Any, low: int, size: int) -> None:
        if not _traced(indices) and (bad := indices[(indices < low) | (indices >= size)]).size:
            raise ValueError(
                f"{first_few(list(map(str, bad[:100])))} is out of range for {self._name(entry)}, "
                f"which has {size} rows there. Use indices from {low} to {size - 1}."
            )

    def _name(self, entry: int) -> str:
        return repr(self._ledger.path(entry))

    def _finish(self, entry: int | None, new: Model, j: int) -> Origin | None:
        origin, shape = None if entry is None else self._entries[entry], new.shapes[j]
        if origin is None or (type(origin) is Old and origin.shape == shape):
            return origin
        path = new.paths[j]
        try:
            origin = settle(origin, shape)
        except ValueError as error:
            raise SurgeryError(f"Cannot make {path!r}: {error}. Resize them first.") from None
        if origin.shape == shape:
            return origin
        self.refused.update(ancestors(origin))
        fix = f"Pass Reset({path!r}) to start it again"
        if len(origin.shape) == len(shape):
            fix = f"Pass Resize({path!r}) if it changed at the end, Take if rows moved, or Reset"
        subject = f"{path!r} from {origin.shape} to {shape}"
        self._problems.add("A shape changed, and no edit says how", subject, f"{fix}.")
        return None

    def _note_leftovers(self, leftovers: set[int], new: Model) -> None:
        for entry in sorted(leftovers):
            path, origin = self._ledger.path(entry), self._entries[entry]
            if entry not in self._made_by:
                self.stranded.update(dict.fromkeys(ancestors(origin), path))
            elif origin:
                self.refused.update(ancestors(origin))
                problem = f"{self._made_by[entry]!r} makes a parameter that new_params lacks"
                self._problems.add(problem, repr(path), f"Correct it, or add Drop({path!r}).")


def _traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _array(value: Any) -> Any:
    return value if _traced(value) else np.array(value)


def _indices(value: Any) -> Any:
    indices = _array(value)
    if indices.ndim != 1 or (indices.size and not jnp.issubdtype(indices.dtype, jnp.integer)):
        raise ValueError(
            f"indices must be a vector of integers, not {indices.dtype}{list(indices.shape)}. "
            "For a mask, pass np.flatnonzero(mask)."
        )
    return indices.astype(np.int32) if _traced(indices) else indices.astype(np.int64)


def _numeric_order(text: str) -> tuple[Any, ...]:
    parts = re.split(r"([0-9]+)", text)
    return tuple(int(part) if i % 2 else part for i, part in enumerate(parts)), text


def _filled(template: str, captures: Sequence[str]) -> str:
    if len(_WILDCARD.findall(template)) > len(captures):
        raise ValueError(f"{template!r} has more wildcards than there is text for.")
    texts = iter(captures)
    return _WILDCARD.sub(lambda _: next(texts), template)
