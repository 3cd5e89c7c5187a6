"""Collect what stands in the way of a strict migration, to report it all at once."""

import collections
from collections.abc import Callable

from graftax._core.errors import SurgeryError, first_few
from graftax._native import Ledger

_SHOWN = 6


class Problems:
    """Paths by what is wrong with them."""

    def __init__(self) -> None:
        self._found: dict[str, dict[str, str | Callable[[], str]]] = collections.defaultdict(dict)

    def add(self, problem: str, subject: str, fix: str | Callable[[], str]) -> None:
        """Record a problem. Of its fixes, only the first is worked out and shown."""
        self._found[problem].setdefault(subject, fix)

    def lines(self) -> list[str]:
        """Each problem with its first few subjects."""
        return [f"{problem}: {first_few(list(at))}." for problem, at in self._found.items()]

    def raise_any(self) -> None:
        """Raise a `SurgeryError` if anything was recorded."""
        if not self._found:
            return
        firsts = (next(iter(at.values())) for at in self._found.values())
        fixes = (fix() if callable(fix) else fix for fix in firsts)
        lines = [f"- {line} {fix}" for line, fix in zip(self.lines(), fixes, strict=True)]
        more = [f"- And {len(lines) - _SHOWN} more kinds."] if len(lines) > _SHOWN else []
        head = "The state cannot be carried over whole."
        tail = "Edits are in gx.surgery. With strict=False, such state is dropped and starts fresh."
        raise SurgeryError("\n".join([head, *lines[:_SHOWN], *more, tail]))


def spelled(ledger: Ledger, entry: int) -> str:
    """Python for a pattern that names one parameter and no other."""
    keys, path = ledger.keys(entry), ledger.path(entry)
    return repr(path if is_plain(keys) and ledger.select(path) == [entry] else keys)


def is_plain(keys: tuple[str, ...]) -> bool:
    """Whether a path, as a pattern, stands for itself."""
    path = "/".join(keys)
    return all(path.split("/")) and len(path) < 1000 and not set(path) & set("*{}")
