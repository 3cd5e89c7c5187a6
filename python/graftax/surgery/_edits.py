"""Edits say how the parameters changed. They name parameters, never places in the state."""

import dataclasses
import re
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from graftax._core.values import brief

Path: TypeAlias = str | int | tuple[Hashable, ...]
Pattern: TypeAlias = Path | re.Pattern[str]


@dataclasses.dataclass(frozen=True, repr=False)
class Edit:
    """What all edits share."""

    @property
    def target(self) -> Pattern:
        """The parameters that the edit applies to: its first argument."""
        pattern: Pattern = getattr(self, dataclasses.fields(self)[0].name)
        return pattern

    def __repr__(self) -> str:
        shown = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            text = repr(value) if isinstance(value, str) else brief(value)
            if field.default is dataclasses.MISSING:
                shown.append(text)
            elif value is not field.default:
                shown.append(f"{field.name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclasses.dataclass(frozen=True, repr=False)
class Rename(Edit):
    """The parameters at `old` are now at `new`.

    Wildcards carry over, as in `Rename("layer_*", "blocks/*")`. All matches move at once, so
    `Rename("{a,b}", "{b,a}")` swaps two.
    """

    old: Pattern
    new: Path


@dataclasses.dataclass(frozen=True, repr=False)
class Copy(Edit):
    """The new parameters at `new` start with a copy of the state of those at `old`."""

    old: Pattern
    new: Path


@dataclasses.dataclass(frozen=True, repr=False)
class Resize(Edit):
    """Any axis of these parameters grew or shrank at its end."""

    pattern: Pattern


@dataclasses.dataclass(frozen=True, repr=False)
class Take(Edit):
    """Along `axis`, new row `i` was old row `indices[i]`, and -1 marks a fresh row.

    `indices` may be traced. It cannot be checked then, and a row out of range starts fresh.
    """

    pattern: Pattern
    indices: Any
    axis: int = 0


@dataclasses.dataclass(frozen=True, repr=False)
class Stack(Edit):
    """The matches were stacked on a new axis 0, in numeric order: `Stack("layer_*", "layers")`.

    Wildcards in `into` take the first captures, as in `Stack("*/layer_*", "*/layers")`.
    """

    pattern: Pattern
    into: str


@dataclasses.dataclass(frozen=True, repr=False)
class Unstack(Edit):
    """The parameters at `path` were split along axis 0: `Unstack("layers", "layer_*")`.

    The last `*` of `into` is the index. Without one, the index is added as a key.
    """

    path: Pattern
    into: str


@dataclasses.dataclass(frozen=True, repr=False)
class Reset(Edit):
    """These parameters start again as `init` would start them.

    `rows` limits that to part of axis 0: indices, a slice or a mask of bools.
    """

    pattern: Pattern
    rows: Any = None


@dataclasses.dataclass(frozen=True, repr=False)
class Drop(Edit):
    """The state of these parameters may go. Any that the model still has start fresh.

    `fields` limits that to the state's fields of those names: `Drop("**", fields="mu")`.
    """

    pattern: Pattern
    fields: str | Sequence[str] | None = dataclasses.field(default=None, kw_only=True)
