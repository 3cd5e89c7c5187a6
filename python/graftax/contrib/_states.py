"""An inner state that only one of two branches updates."""

import jax

from graftax._core.align import structure_of
from graftax._core.control import like_state
from graftax._core.types import OptState


def typed_as(new: OptState, old: OptState) -> OptState:
    """`new` in the classes and dtypes of `old`, which the other branch returns as it is."""
    return structure_of(old).unflatten(jax.tree.leaves(like_state(new, old)[0]))
