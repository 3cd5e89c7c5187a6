"""Keep what a user's function measures in a state, with the same types at every step."""

from typing import Any

import jax
import jax.numpy as jnp

from graftax._core.align import structure_of
from graftax._core.numerics import cast_like
from graftax._core.state.fill import slot_dtype
from graftax._core.types import PyTree


def first_record(measurement: PyTree) -> PyTree:
    """A measurement in buffers of its own, as a measure may return its input."""
    return jax.tree.map(lambda x: jnp.array(x, slot_dtype(x)), measurement)


def next_record(measurement: PyTree, last: Any) -> PyTree:
    """A measurement in the dtypes of the last record, if that has the same structure."""
    record = first_record(measurement)
    same = structure_of(record) == structure_of(last)
    return jax.tree.map(cast_like, record, last) if same else record
