"""Take a state apart: which transformation, field and parameter does each array belong to?"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from graftax._core.state.age import PREFIX
from graftax._core.state.components import Keys, Route, children, is_counter
from graftax._core.state.slots import (
    Axes,
    Count,
    Declaration,
    Field,
    Global,
    Inner,
    ScheduleStates,
    Shape,
    Slot,
    SlotShapes,
    declaration,
    field_names,
)
from graftax._core.types import PyTree
from graftax._native import leaves_with_keys, owners
from graftax._storage.packing import PackedState, unpack
from graftax._storage.quantized import Quantized, is_quantized
from graftax.surgery._errors import SurgeryError
from graftax.surgery._model import Model, dtype_of, shape

# One parameter's arrays in one slot: the number of each, by the keys below the parameter.
Cells: TypeAlias = dict[Keys, int]
_CODE_DTYPES = frozenset(map(np.dtype, (np.int8, np.uint8)))


@dataclasses.dataclass(eq=False)
class Unit:
    """One transformation's state. Arrays are given by their numbers in the `Anatomy`.

    Attributes:
        name: The class's name, or what stands in for it.
        keys: Where it is.
        route: The way there through the combinators.
        fields: What each field is.
        init_only: The arguments that only its `init` reads.
        slots: For each slot, the cells of each parameter that it covers.
        others: For each other field, its arrays. A slot's arrays that belong to no parameter
            are here too.
    """

    name: str
    keys: Keys
    route: Route
    fields: Mapping[str, Field]
    init_only: frozenset[str] = frozenset()
    slots: dict[str, dict[int, Cells]] = dataclasses.field(default_factory=dict)
    others: dict[str, Cells] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def params(self) -> frozenset[int]:
        """The parameters that it has slots for."""
        return frozenset(itertools.chain.from_iterable(self.slots.values()))

    def slot(self, field: str) -> Slot:
        """A slot's declaration."""
        kind = self.fields[field]
        assert isinstance(kind, Slot)
        return kind

    def family(self, *, by_fields: bool) -> Hashable:
        """What units have in common whose fields mean the same. Tracking age makes no new one."""
        names = (
            n for n, kind in self.fields.items() if not (isinstance(kind, Slot) and kind.births)
        )
        return frozenset(names), None if by_fields else self.name.removeprefix(PREFIX)

    def counter(self) -> tuple[int, Count] | None:
        """The number and declaration of its first step counter."""
        for field, kind in self.fields.items():
            if isinstance(kind, Count) and self.others.get(field):
                return next(iter(self.others[field].values())), kind
        return None


class Span(NamedTuple):
    """One parameter's share of a leaf that holds several.

    Attributes:
        vector: The leaf's number.
        start: Where the share starts along the leaf's first axis.
        shape: The share's own shape.
        is_row: It is a row of a stack, as under `packed`, and not a stretch of `flatten`'s vector.
    """

    vector: int
    start: int
    shape: Shape
    is_row: bool = False


class _Type(NamedTuple):
    dtype: Any


class Anatomy:
    """A state's units, outermost first.

    Arrays are numbered as the state's leaves are, and the `spans` follow on from those. A
    `Quantized` goes by the number of its codes, and `scales` has the number of its other leaf.

    Args:
        numbered: The state's structure, with the number of each leaf in its place.
        leaves: The arrays, of which only shapes and dtypes are read.
        model: The parameters.
        mirror: The parameters' numbers, under the keys that slots use. By default, their own.
        recognise: Finds the declaration of a dict that stands for a state.
    """

    def __init__(
        self,
        numbered: PyTree,
        leaves: Sequence[Any],
        model: Model,
        mirror: PyTree = None,
        recognise: Callable[[Any], Declaration | None] = lambda node: None,
    ) -> None:
        self.numbered, self.leaves, self.model = numbered, leaves, model
        self.shapes = [shape(leaf) for leaf in leaves]
        self.spans: dict[int, Span] = {}
        self.units: list[Unit] = []
        self._mirror = model.tree if mirror is None else mirror
        self._order = range(len(model.shapes)) if mirror is None else jax.tree.leaves(mirror)
        self._recognise = recognise
        self._unpacked: list[tuple[Keys, PyTree]] = []
        self.scales: dict[int, int] = {}
        self._visit([(0, self._by_codes(numbered))], "", (), (), root=True)

    def _by_codes(self, numbered: PyTree) -> PyTree:
        if not _CODE_DTYPES.intersection(getattr(x, "dtype", None) for x in self.leaves):
            return numbered

        def is_pair(node: Any) -> bool:
            return is_quantized(node) or (
                type(node) is dict and node.keys() == {*Quantized._fields}
            )

        def codes(node: Any) -> Any:
            if not is_pair(node):
                return node
            pair = Quantized(**node) if type(node) is dict else node
            number, scales = jax.tree.leaves(pair)
            self.scales[number] = scales
            return number

        return jax.tree.map(codes, numbered, is_leaf=is_pair)

    def holder(self, number: int) -> int:
        """The number of the leaf that holds an array."""
        return self.spans[number].vector if number in self.spans else number

    def leaf(self, number: int) -> Any:
        """That leaf."""
        return self.leaves[self.holder(number)]

    def forget_values(self) -> None:
        """Keep only dtypes, so that a plan does not hold the old state in memory."""
        self.leaves = [_Type(dtype_of(x)) for x in self.leaves]

    def axes(self, unit: Unit, field: str, param: int, part: Keys) -> Axes | str | None:
        """The parameter axes that an array follows; None for a placeholder; else why unknown."""
        own, full = self.shapes[unit.slots[field][param][part]], self.model.shapes[param]
        siblings = {
            name: self.shapes[cells[param][()]]
            for name, cells in unit.slots.items()
            if () in cells.get(param, ())
        }
        shapes = SlotShapes(full, own, siblings, part)
        if unit.slot(field).fits(shapes):
            return unit.slot(field).axes(shapes)
        runs = itertools.combinations(range(len(full) + 1), 2)
        merged = {math.prod(full[i:j]) for i, j in runs} - set(full)
        if any(n in merged or (n in full and full.count(n) + own.count(n) > 2) for n in own):
            return f"its shape {own} does not tell which axes of {full} it follows"
        return tuple(full.index(n) if n in full else None for n in own)

    def _visit(
        self,
        below: Sequence[tuple[str | int, Any]],
        name: str,
        keys: Keys,
        route: Route,
        *,
        root: bool = False,
    ) -> None:
        """Sort the children of a node that declares nothing."""
        fields: dict[str, Field] = {}
        unit = Unit(name, keys, route, fields)
        position = len(self.units)
        for step, node in below:
            where = (keys, route) if root else ((*keys, str(step)), (*route, step))
            declared = declaration(type(node)) or self._recognise(node)
            if declared:
                self._dissect(node, declared, *where)
            elif (kind := self._infer(str(step), node)) is None:
                own = type(node).__name__ if field_names(type(node)) else ""
                self._visit(children(node), own, *where)
            elif name or not str(step).isdecimal():
                fields[str(step)] = kind
                self._file(unit, str(step), node)
            else:
                # A link's position in a chain may change, so it names nothing.
                self.units.append(Unit("", *where, {"": kind}))
                self._file(self.units[-1], "", node)
        if fields:
            self.units.insert(position, unit)

    def _dissect(self, node: Any, declared: Declaration, keys: Keys, route: Route) -> None:
        if declared is declaration(PackedState):
            self._dissect_packed(node, (*keys, "inner_state"), route)
            return
        unit = Unit(declared.name, keys, route, declared.fields, declared.init_only)
        self.units.append(unit)
        for field, kind in declared.fields.items():
            value = node.get(field) if type(node) is dict else getattr(node, field)
            if isinstance(kind, Inner | ScheduleStates):
                self._visit([(0, value)], "", (*keys, field), route, root=True)
            else:
                self._file(unit, field, value)

    def _dissect_packed(self, node: Any, keys: Keys, route: Route) -> None:
        def rows_of(stack: int) -> list[int]:
            length, *own = self.shapes[stack]
            return [self._add(Span(stack, row, tuple(own), is_row=True)) for row in range(length)]

        if type(node) is not dict:
            inner = unpack(node, rows_of)
        elif "stacks" not in node:
            inner = node["inner_state"]
        else:
            raise SurgeryError(
                "The checkpoint has the stacks of gx.packed, and does not tell whose rows they "
                "hold. Pass the optimizer that made it as old_tx."
            )
        self._unpacked.append((keys, inner))
        self._visit([(0, inner)], "", keys, route, root=True)

    def _add(self, span: Span) -> int:
        self.spans[len(self.shapes)] = span
        self.shapes.append(span.shape)
        return len(self.shapes) - 1

    def _infer(self, name: str, node: Any) -> Field | None:
        """What an undeclared node is, or None if it is only a container."""
        keys, numbers = leaves_with_keys(node)
        if keys == [()]:
            own = self.shapes[numbers[0]]
            if is_counter(name, [self.leaves[numbers[0]]]):
                return Count()
            only_param = self.model.keys == [()] and (own or own == self.model.shapes[0])
            return Slot() if only_param or self._holds_all(own) else Global()
        found = owners(self._mirror, node)
        if not found or not all(found) or self.model.keys == [()]:
            return None
        # In a tuple of parameters, position 0 could as well be the first link of a chain.
        deeper = any(owner and owner[1] for owner in found)
        if deeper and keys[0][0].isdecimal():
            return None

        # A link of a named chain may be called like a parameter.
        def is_state(x: Any) -> bool:
            declared = declaration(type(x)) or self._recognise(x)
            return bool(declared and declared.fields)

        holds_states = deeper and any(map(is_state, jax.tree.leaves(node, is_leaf=is_state)))
        return None if holds_states else Slot()

    def _holds_all(self, own: Shape) -> bool:
        return len(own) == 1 and own[0] == sum(map(math.prod, self.model.shapes)) > 0

    def _file(self, unit: Unit, field: str, value: Any) -> None:
        if not isinstance(unit.fields[field], Slot):
            unit.others[field] = dict(zip(*leaves_with_keys(value), strict=True))
            return
        cells = unit.slots[field] = {}
        numbers, found = jax.tree.leaves(value), owners(self._mirror, value)
        if len(numbers) == 1 and leaves_with_keys(value)[0] == [()]:
            own = self.shapes[numbers[0]]
            if self._holds_all(own) and not (found[0] and own == self.model.shapes[0]):
                start = 0
                for param, full in enumerate(self.model.shapes):
                    cells[param] = {(): self._add(Span(numbers[0], start, full))}
                    start += math.prod(full)
                return
        for number, owner in zip(numbers, found, strict=True):
            if owner:
                cells.setdefault(self._order[owner[0]], {})[owner[1]] = number
        if not all(found):
            rows = zip(*leaves_with_keys(value), found, strict=True)
            unit.others[field] = {keys: number for keys, number, owner in rows if not owner}

    @functools.cached_property
    def shares(self) -> dict[int, list[int]]:
        """For each leaf that has spans, their numbers in order."""
        shares: dict[int, list[int]] = {}
        for number, span in self.spans.items():
            shares.setdefault(span.vector, []).append(number)
        return shares

    @functools.cached_property
    def paths(self) -> list[str]:
        """The path of each array. That of a span ends in its parameter's."""
        paths = [""] * len(self.shapes)
        for above, tree in ((), self.numbered), *self._unpacked:
            for keys, number in zip(*leaves_with_keys(tree), strict=True):
                paths[number] = "/".join((*above, *keys))
        stretches = ((number, span) for number, span in self.spans.items() if not span.is_row)
        for (number, span), param in zip(stretches, itertools.cycle(self.model.paths)):
            paths[number] = f"{paths[span.vector]}/{param}"
        return paths


def dissect(state: PyTree, model: Model) -> Anatomy:
    """The anatomy of a state that has its types."""
    leaves = jax.tree.leaves(state)
    return Anatomy(jax.tree.unflatten(jax.tree.structure(state), range(len(leaves))), leaves, model)
