"""Call a jitted function on many leaves with few traced calls.

Tracing and lowering cost far more for each call than for each argument. So under a trace, leaves
of one shape go through an outer `jit` in batches. XLA inlines both levels, to the same program.
"""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax

Row: TypeAlias = Sequence[Any]
_FEWEST_BATCHED = 9


class StandIn:
    """A leaf that stands for an array. Rows that hold one go to its class, in place of this module.

    The class has a static method for each of `map_rows`, `fold_rows` and `sum_rows`.
    """

    __slots__ = ()


def _stand_in(rows: Mapping[int, Row]) -> Any:
    classes = set(map(type, jax.tree.leaves(list(rows.values()))))
    return next((cls for cls in classes if issubclass(cls, StandIn)), None)


def _batches(rows: Mapping[int, Row]) -> Iterator[list[int]]:
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    for index, row in rows.items():
        if isinstance(row[0], jax.core.Tracer):
            groups[row[0].aval].append(index)
        else:
            yield [index]
    for group in groups.values():
        # One batch is traced leaf by leaf, and then called once for each batch.
        size = math.isqrt(len(group)) if len(group) >= _FEWEST_BATCHED else 1
        whole = len(group) - len(group) % size
        yield from (group[start : start + size] for start in range(0, whole, size))
        yield from ([index] for index in group[whole:])


def map_rows(
    function: Callable[..., Any], shared: Any, rows: Mapping[int, Row], *, cheap: bool = False
) -> dict[int, Any]:
    """`function(shared, *row)` for each row. For `cheap`, see `leafwise`."""
    if cls := _stand_in(rows):
        return dict(cls.map_rows(function, shared, rows, cheap=cheap))
    results = {}
    for batch in _batches(rows):
        if len(batch) == 1:
            results[batch[0]] = function(shared, *rows[batch[0]])
        else:
            outputs = _map(function, shared, [rows[index] for index in batch])
            results.update(zip(batch, outputs, strict=True))
    return results


def fold_rows(function: Callable[..., Any], carry: Any, rows: Mapping[int, Row]) -> Any:
    """`carry = function(carry, *row)` for each row, in any order."""
    if cls := _stand_in(rows):
        return cls.fold_rows(function, carry, rows)
    for batch in _batches(rows):
        if len(batch) == 1:
            carry = function(carry, *rows[batch[0]])
        else:
            carry = _fold(function, carry, [rows[index] for index in batch])
    return carry


def sum_rows(function: Callable[..., Any], carry: Any, rows: Mapping[int, Row]) -> Any:
    """`fold_rows`, from `(shared, zeros)`, for a function that only adds to the second item."""
    if cls := _stand_in(rows):
        return cls.sum_rows(function, carry, rows)
    return fold_rows(function, carry, rows)


@functools.partial(jax.jit, static_argnums=0)
def _map(function: Callable[..., Any], shared: Any, rows: Sequence[Row]) -> list[Any]:
    return [function(shared, *row) for row in rows]


@functools.partial(jax.jit, static_argnums=0)
def _fold(function: Callable[..., Any], carry: Any, rows: Sequence[Row]) -> Any:
    for row in rows:
        carry = function(carry, *row)
    return carry
