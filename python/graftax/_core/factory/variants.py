"""Optimizers that keep their state in another's class, as optax's layout has them do.

Adamax keeps a maximum in the field where Adam keeps a mean of squares. The state cannot tell the
two apart, so the factory says what its fields hold.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from graftax._core.state.slots import Slot

_Factory = TypeVar("_Factory", bound=Callable[..., Any])


class Variant(NamedTuple):
    """An optimizer's name, and the slots that differ from what their class declares.

    It is `seeded` if its first update fills the second moment.
    """

    name: str
    slots: Mapping[str, Slot]
    seeded: bool


def variant(name: str, *, seeded: bool = False, **slots: Slot) -> Callable[[_Factory], _Factory]:
    """Decorate such a factory, above `recipe`."""

    def declare(factory: _Factory) -> _Factory:
        vars(factory)["variant"] = Variant(name, slots, seeded)
        return factory

    return declare
