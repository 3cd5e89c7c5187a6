"""Bias corrections by each entry's own age, for models that grow.

Per leaf and per axis, one vector holds the count at which each index was added. An element is as
young as the youngest of its indices, which is exact for growth along any axes.
"""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graftax._core.fill import full
from graftax._core.slots import Axes, Slot, SlotShapes, declaration, declare
from graftax._core.types import Params, PyTree

PREFIX = "Aged"


def _axes(shapes: SlotShapes) -> Axes:
    return (int(shapes.part[-1]),) if shapes.param and shapes.part else ()


BORN = Slot(axes=_axes, signed=False, summary="min", learned=False, births=True)


def aged(cls: type) -> Any:
    """The state class `Aged<cls>`, with one more field, `born`. Bind it beside `cls`, to pickle."""
    declared = declaration(cls)
    assert declared, "declare the class first"
    fields = {**declared.fields, "born": BORN}
    twin = collections.namedtuple(PREFIX + cls.__name__, fields, module=cls.__module__)  # type: ignore[misc]
    twin.__doc__ = f"`{cls.__name__}`, with the count at which each row and column was added."
    return declare(declared.init_only, **fields)(twin)


def births(params: Params) -> PyTree:
    """The first value of `born`: a vector of zeros for each axis, or one zero for a scalar."""
    ranks = [max(np.ndim(leaf), 1) for leaf in jax.tree.leaves(params)]
    by_axis = [
        full(params, 0, jnp.int32, functools.partial(_along, axis))
        for axis in range(max(ranks, default=1))
    ]
    return jax.tree.map(lambda p, *vectors: vectors[: max(np.ndim(p), 1)], params, *by_axis)


def _along(axis: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[axis : axis + 1]
