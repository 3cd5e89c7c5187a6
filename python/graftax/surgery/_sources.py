"""How each array of the new state is made, once the old state's values are at hand."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from graftax._core.numerics import divide, is_inexact, wide_dtype
from graftax._core.state.slots import Axes, Shape
from graftax.surgery._anatomy import Unit
from graftax.surgery._pieces import Piece, spread

# Stands for an array of zeros that the old state did not store.
ZEROS = -1


class Values(Protocol):
    """What a source can draw on."""

    def old(self, number: int) -> Array:
        """An array of the old state."""

    def fresh(self, number: int) -> Array:
        """An array of the new state, as `init` gives it."""

    def count(self, unit: Unit) -> Array:
        """The step count of a unit of the new state."""

    def bias(self, unit: Unit, decay: str | None) -> Any:
        """The `1 - decay**count` of an old or new unit, or 1 without a decay."""


class Step(NamedTuple):
    """A new counter that goes on from an old one."""

    counter: int
    offset: int

    def compute(self, values: Values, number: int, dtype: Any) -> Array:
        """The new array."""
        return values.old(self.counter) + self.offset


@dataclasses.dataclass(frozen=True)
class Derived:
    """A slot's array that is computed from old ones.

    Attributes:
        pieces: The old arrays, after the edits. Without a `summary` there is one, in final shape.
        unit: The new unit.
        field: The slot.
        axes: The parameter axes that the new array follows.
        shape: Its shape.
        param: The new parameter's shape.
        summary: How to condense the pieces into the array, if their axes are not its own.
        donors: The unit and field of each old array that comes from another class of state.
    """

    pieces: Sequence[Piece]
    unit: Unit
    field: str
    axes: Axes
    shape: Shape
    param: Shape
    summary: str | None
    donors: Mapping[int, tuple[Unit, str]]

    @property
    def needs_fresh(self) -> bool:
        """Whether some entries may start as `init` starts them."""
        return any(piece.has_new for piece in self.pieces) and not self.unit.slot(self.field).births

    def compute(self, values: Values, number: int, dtype: Any) -> Array:
        """The new array."""
        slot = self.unit.slot(self.field)
        exact = not is_inexact(dtype) or not (self.donors or self.summary)
        working = dtype if exact else wide_dtype(dtype)

        def read(source: int, shape: Shape) -> Array:
            if source == ZEROS:
                return jnp.zeros(shape, working)
            array = values.old(source).astype(working)
            if source in self.donors:
                donor, field = self.donors[source]
                had = values.bias(donor, donor.slot(field).debiased_by)
                array *= divide(values.bias(self.unit, slot.debiased_by), had).astype(working)
            return array

        arrays = [piece.read(read) for piece in self.pieces]
        known = [piece.read(_everywhere) if piece.has_new else None for piece in self.pieces]
        if slot.births:
            now = values.count(self.unit).astype(working)
            pairs = zip(arrays, known, strict=True)
            arrays = [x if old is None else jnp.where(old, x, now) for x, old in pairs]
        array, old = self._condensed(arrays, known) if self.summary else (arrays[0], known[0])
        array = array.astype(dtype)
        if old is None or not self.needs_fresh:
            return array
        return jnp.where(old, array, values.fresh(number))

    def _condensed(self, arrays: list[Array], known: list[Array | None]) -> tuple[Array, Array]:
        rank = len(self.param)
        lacking = tuple(axis for axis in range(rank) if axis not in self.axes)
        shape = tuple(size for axis, size in enumerate(self.param) if axis in self.axes)
        reduced, counts = [], []
        for piece, array, old in zip(self.pieces, arrays, known, strict=True):
            old = spread(jnp.ones(piece.shape, bool) if old is None else old, piece.axes, rank)
            counts.append(old.sum(lacking))
            reduced.append(_REDUCE[str(self.summary)](spread(array, piece.axes, rank), lacking))
        if self.summary == "mean":
            reduced = [divide(reduced[0], counts[0].astype(reduced[0].dtype))]
        # Each piece bounds the quantity, so the tightest bound is the best.
        tightest = jnp.minimum if self.summary == "max" else jnp.maximum
        array = jnp.broadcast_to(functools.reduce(tightest, reduced), shape)
        old = jnp.broadcast_to(functools.reduce(jnp.minimum, counts) > 0, shape)
        return array.reshape(self.shape), old.reshape(self.shape)


_REDUCE: dict[str, Callable[..., Array]] = {
    "mean": jnp.sum,
    "sum": jnp.sum,
    "max": lambda x, axes: jnp.max(x, axes) if x.size else jnp.sum(x, axes, x.dtype),
    "min": lambda x, axes: jnp.min(x, axes) if x.size else jnp.sum(x, axes, x.dtype),
}


def _everywhere(source: int, shape: Shape) -> Array:
    return jnp.ones(shape, bool)


class Newborn(NamedTuple):
    """The births of a parameter that is new as a whole."""

    unit: Unit
    shape: Shape

    def compute(self, values: Values, number: int, dtype: Any) -> Array:
        """The new array."""
        return jnp.zeros(self.shape, dtype) + values.count(self.unit).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Argument:
    """A factory's argument that `init` stores. It is `tx`'s, in the old array if that is equal."""

    old: int
    needs_fresh = True

    def compute(self, values: Values, number: int, dtype: Any) -> Array:
        """The new array."""
        old, fresh = values.old(self.old), values.fresh(number)
        equal = jnp.array_equal(old.astype(dtype), fresh)
        return fresh if isinstance(equal, jax.core.Tracer) or not equal else old


# The number of an old array that is kept, None for what `init` gives, or a computation.
Source: TypeAlias = int | Step | Argument | Derived | Newborn | None
