"""States that borrow another transformation's class, as optax's layout has them do.

Adamax keeps a maximum in the field where Adam keeps a mean of squares. The state cannot tell the
two apart, so their `init` does, to whoever is listening.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from graftax._core.types import GradientTransformation, OptState, Params

_HEARD = contextvars.ContextVar[list[tuple[OptState, str]] | None]("variants", default=None)


def as_variant(name: str, tx: GradientTransformation) -> GradientTransformation:
    """`tx`, whose state's fields do not mean what their class declares."""

    def init(params: Params) -> OptState:
        state = tx.init(params)
        if (heard := _HEARD.get()) is not None:
            # By its counter, which outlasts a wrapper that rebuilds the state around it.
            heard.append((state.count, name))
        return state

    return GradientTransformation(init, tx.update)


@contextlib.contextmanager
def listening() -> Iterator[list[tuple[OptState, str]]]:
    """Collect the counter of each variant's state that is made meanwhile, with its name."""
    heard: list[tuple[OptState, str]] = []
    token = _HEARD.set(heard)
    try:
        yield heard
    finally:
        _HEARD.reset(token)
