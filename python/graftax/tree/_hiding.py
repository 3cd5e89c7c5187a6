"""Which matches of a name are meant, when a state and its parameters both use that name.

A state's own field or hyperparameter hides the matches inside slots and inside schedule states.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from graftax._core.state import slots
from graftax._native import Structure


class Match(NamedTuple):
    """What a node that was found by name is to the states above it.

    Attributes:
        node: The node.
        own: It is a state, a state's field or a hyperparameter, outside slots and schedules.
        buried: It is inside a slot or a schedule's state.
        schedule_count: It is the step count of a schedule.
        owner: For a hyperparameter, the state that it is injected into.
        undeclared_holder: For a field of an undeclared NamedTuple, that tuple.
        above: The containers above it.
    """

    node: int
    own: bool
    buried: bool
    schedule_count: bool
    owner: int | None
    undeclared_holder: int | None
    above: tuple[int, ...]


class _Undeclared:
    """A field of a NamedTuple that declares nothing."""


_FieldOf = Callable[[type, str], slots.Field | _Undeclared | None]


def visible(
    structure: Structure, name: str, nodes: list[int], *, counters: bool = False
) -> list[Match]:
    """Drop the matches that others hide. With `counters`, schedules' step counts stay."""
    field_of = cache(_field_of)
    matches = [_describe(structure, name, node, field_of) for node in nodes]
    if not any(match.own for match in matches):
        return matches
    # An undeclared state may keep slots anywhere, so its field hides all but other states' fields.
    undeclared = {match.undeclared_holder for match in matches if match.own}

    def hidden(match: Match) -> bool:
        if match.buried:
            return not (counters and match.schedule_count)
        return not match.own and not undeclared.isdisjoint(match.above)

    return [match for match in matches if not hidden(match)]


def _describe(structure: Structure, name: str, node: int, field_of: _FieldOf) -> Match:
    steps = structure.steps(node)
    above = tuple(container for container, _, _ in steps)
    if not steps or steps[-1][2] != name:
        # A state that was found by the name of its class.
        fields = [field_of(cls, key) for _, cls, key in steps]
        buried = any(isinstance(field, slots.Slot | slots.ScheduleStates) for field in fields)
        return Match(node, not buried, buried, False, None, None, above)

    *outer, last = (field_of(cls, key) for _, cls, key in steps)
    in_slot = any(isinstance(field, slots.Slot) for field in outer)
    in_schedule = any(isinstance(field, slots.ScheduleStates) for field in outer)
    injected = bool(outer) and isinstance(outer[-1], slots.Hyperparams)
    undeclared = isinstance(last, _Undeclared)
    counts = isinstance(last, slots.Count) or (undeclared and name == "count")
    return Match(
        node,
        own=(last is not None or injected) and not (in_slot or in_schedule),
        buried=in_slot or in_schedule,
        schedule_count=counts and in_schedule and not in_slot,
        owner=above[-2] if injected else None,
        undeclared_holder=above[-1] if undeclared else None,
        above=above,
    )


def _field_of(cls: type, key: str) -> slots.Field | _Undeclared | None:
    if declared := slots.declaration(cls):
        return declared.fields.get(key)
    return _Undeclared() if issubclass(cls, tuple) and hasattr(cls, "_fields") else None
