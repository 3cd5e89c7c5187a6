"""Where a new parameter comes from: a small expression over the old ones. None is "nowhere"."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from graftax._core.state.slots import Shape

# A shape in which None stands for a size that later edits do not decide.
Wanted: TypeAlias = tuple[int | None, ...]


class Old(NamedTuple):
    """An old parameter, by its place in flatten order."""

    param: int
    shape: Shape


@dataclasses.dataclass(frozen=True)
class Changed:
    """An origin after one more edit, and the shape that it then has."""

    source: "Origin"
    shape: Shape


@dataclasses.dataclass(frozen=True)
class Resized(Changed):
    """Cut or padded at the end of each axis."""


@dataclasses.dataclass(frozen=True)
class Taken(Changed):
    """Gathered along an axis. An index of -1 gives a fresh row."""

    indices: Any
    axis: int


@dataclasses.dataclass(frozen=True)
class Picked(Changed):
    """One entry of axis 0."""

    position: int


@dataclasses.dataclass(frozen=True)
class Without(Changed):
    """With some fields of its state dropped."""

    fields: frozenset[str]


@dataclasses.dataclass(frozen=True)
class Stacked:
    """Several origins on a new axis 0."""

    sources: tuple["Origin | None", ...]
    shape: Shape


Origin: TypeAlias = Old | Changed | Stacked


def ancestors(origin: Origin | None) -> Iterator[int]:
    """The old parameters in an origin."""
    if isinstance(origin, Old):
        yield origin.param
    elif isinstance(origin, Stacked):
        for source in origin.sources:
            yield from ancestors(source)
    elif origin is not None:
        yield from ancestors(origin.source)


def settle(origin: Origin, wanted: Wanted) -> Origin:
    """Give each `Resized` its shape, which only the new parameter knows, working back from that."""
    if isinstance(origin, Old) or len(wanted) != len(origin.shape):
        return origin
    if isinstance(origin, Stacked):
        sources = tuple(s and settle(s, wanted[1:]) for s in origin.sources)
        shapes = {s.shape for s in sources if s}
        if len(shapes) > 1:
            raise ValueError(f"it stacks parameters of the shapes {sorted(shapes)}")
        return Stacked(sources, (len(sources), *shapes.pop()))
    if isinstance(origin, Resized):
        source = settle(origin.source, (None,) * len(wanted))
        shape = tuple(n if w is None else w for n, w in zip(source.shape, wanted, strict=True))
        return source if shape == source.shape else Resized(source, shape)
    if isinstance(origin, Picked):
        source = settle(origin.source, (None, *wanted))
        return dataclasses.replace(origin, source=source, shape=source.shape[1:])
    if isinstance(origin, Taken):
        axis = origin.axis
        source = settle(origin.source, (*wanted[:axis], None, *wanted[axis + 1 :]))
        shape = (*source.shape[:axis], origin.shape[axis], *source.shape[axis + 1 :])
        return dataclasses.replace(origin, source=source, shape=shape)
    source = settle(origin.source, wanted)
    return dataclasses.replace(origin, source=source, shape=source.shape)
