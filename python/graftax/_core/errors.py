"""Error types, and the wording that all messages share."""

import difflib
from collections.abc import Iterable, Sequence


class PrecisionWarning(UserWarning):
    """A state's dtype is too coarse for the average that it is meant to hold."""


class MissingArgumentError(ValueError, TypeError):
    """`update` lacks `params` or an extra argument.

    It has both bases because programs written for optax catch `ValueError` for the first and
    `TypeError` for the second.
    """


def first_few(items: Sequence[str], limit: int = 5) -> str:
    """Join the first `limit` items, and count the rest."""
    shown = ", ".join(items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that offers the nearest names; or nothing."""
    close = difflib.get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
