"""Read a tensor as matrices, by the dimension numbers that Muon and GaLore take."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graftax._core.align import Columns
from graftax._core.factory.masks import Marked
from graftax._core.numerics import is_trainable
from graftax._core.state.slots import Shape
from graftax._core.types import PyTree
from graftax._core.values import brief

AxisOrAxes: TypeAlias = int | Sequence[int]


@dataclasses.dataclass(frozen=True)
class View:
    """A tensor's shape, and which of its axes make up the rows and the columns of a matrix."""

    shape: Shape
    row_axes: tuple[int, ...]
    column_axes: tuple[int, ...]

    @property
    def batch_axes(self) -> tuple[int, ...]:
        """The other axes, along which the tensor holds separate matrices."""
        named = self.row_axes + self.column_axes
        return tuple(axis for axis in range(len(self.shape)) if axis not in named)

    @property
    def rows(self) -> int:
        """The height of a matrix."""
        return math.prod(self.shape[axis] for axis in self.row_axes)

    @property
    def columns(self) -> int:
        """The width of a matrix."""
        return math.prod(self.shape[axis] for axis in self.column_axes)

    @property
    def _order(self) -> tuple[int, ...]:
        return self.batch_axes + self.row_axes + self.column_axes

    def matrices(self, tensor: Array) -> Array:
        """The tensor with shape `(*batch, rows, columns)`."""
        batch = (self.shape[axis] for axis in self.batch_axes)
        return tensor.transpose(self._order).reshape(*batch, self.rows, self.columns)

    def tensor(self, matrices: Array) -> Array:
        """The reverse of `matrices`."""
        ordered = matrices.reshape([self.shape[axis] for axis in self._order])
        return ordered.transpose(np.argsort(self._order).tolist())


@dataclasses.dataclass(frozen=True)
class _Entry:
    """One entry of a tree of dimension numbers, as a leaf."""

    numbers: Any


def _is_numbers(node: Any) -> bool:
    return hasattr(node, "reduction_axis") and hasattr(node, "output_axis")


def axes_by_leaf(name: str, numbers: Any, tree: PyTree) -> list[tuple[Any, Any] | None]:
    """The reduction and output axes of each leaf in `Columns(tree)`, or None if it has none.

    Args:
        name: Names the argument in errors.
        numbers: None, for every matrix as it is; one pair, for every leaf with two axes or more;
            a tree of pairs and Nones, which may be a prefix; or a function that makes one.
        tree: The parameters or the updates.
    """
    leaves = Columns("updates", tree).leaves
    if numbers is None:
        return [(0, 1) if np.ndim(leaf) == 2 else None for leaf in leaves]
    # An Equinox module is callable, but one that mirrors the parameters is data.
    if callable(numbers) and type(numbers) is not type(tree):
        numbers = numbers(tree)
    if _is_numbers(numbers):
        pair = numbers.reduction_axis, numbers.output_axis
        return [pair if np.ndim(leaf) > 1 else None for leaf in leaves]
    entries = jax.tree.map(_Entry, numbers, is_leaf=lambda x: x is None or _is_numbers(x))
    marked = Marked(name, entries, tree)
    found: list[tuple[Any, Any] | None] = []
    for i, (entry, piece) in enumerate(zip(marked.marks, marked.pieces, strict=True)):
        given = entry and entry.numbers
        if not (given is None or _is_numbers(given)):
            raise TypeError(
                f"{name} has {brief(given)} at {marked.where([i])}. Give dimension numbers, such "
                "as gx.contrib.MuonDimensionNumbers(reduction_axis=0, output_axis=1), or None."
            )
        axes = None if given is None else (given.reduction_axis, given.output_axis)
        found += [None if leaf is None else axes for leaf in Columns(name, piece).leaves]
    return found


def views(name: str, numbers: Any, tree: PyTree) -> list[View | None]:
    """Like `axes_by_leaf`, checked against each shape. A leaf that is not trained may misfit."""
    given = Columns("updates", tree)
    found = []
    for i, axes in enumerate(axes_by_leaf(name, numbers, tree)):
        shape = np.shape(given.leaves[i])
        found.append(None if axes is None else _view(shape, *axes))
        if axes and found[-1] is None and is_trainable(given.leaves[i]):
            raise ValueError(
                f"{name} gives {where(given, i)} the reduction axis {axes[0]} and the output axis "
                f"{axes[1]}. Name different axes of a leaf that has at least two, or give it None."
            )
    return found


def _view(shape: Shape, *named: AxisOrAxes) -> View | None:
    rank = len(shape)
    rows, columns = (tuple(map(operator.index, np.atleast_1d(axes))) for axes in named)
    axes = rows + columns
    if rank < 2 or len({axis % rank for axis in axes if -rank <= axis < rank}) < len(axes):
        return None
    return View(shape, tuple(a % rank for a in rows), tuple(a % rank for a in columns))


def where(given: Columns, index: int) -> str:
    """A leaf's path and shape, for an error."""
    return f"{given.paths()[index] or '(the root)'!r}, of shape {np.shape(given.leaves[index])},"


def adjoint(matrices: Array) -> Array:
    """The conjugate transpose."""
    return jnp.conj(matrices.mT)
