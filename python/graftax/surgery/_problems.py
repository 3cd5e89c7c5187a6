"""Collect what stands in the way of a strict migration, to report it all at once."""

import collections

from graftax._core.errors import first_few
from graftax.surgery._errors import SurgeryError

_SHOWN = 6


class Problems:
    """Paths by what is wrong with them."""

    def __init__(self) -> None:
        self._found: dict[str, dict[str, str]] = collections.defaultdict(dict)

    def add(self, problem: str, subject: str, fix: str) -> None:
        """Record a problem. Of the fixes for one problem, the first is shown as the example."""
        self._found[problem].setdefault(subject, fix)

    def lines(self) -> list[str]:
        """Each problem with its first few subjects."""
        return [f"{problem}: {first_few(list(at))}." for problem, at in self._found.items()]

    def raise_any(self) -> None:
        """Raise a `SurgeryError` if anything was recorded."""
        if not self._found:
            return
        fixes = (next(iter(at.values())) for at in self._found.values())
        lines = [f"- {line} {fix}" for line, fix in zip(self.lines(), fixes, strict=True)]
        more = [f"- And {len(lines) - _SHOWN} more kinds."] if len(lines) > _SHOWN else []
        head = "The state cannot be carried over whole."
        tail = "Edits are in gx.surgery. With strict=False, such state is dropped and starts fresh."
        raise SurgeryError("\n".join([head, *lines[:_SHOWN], *more, tail]))
