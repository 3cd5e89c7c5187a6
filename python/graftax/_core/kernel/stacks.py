"""Compute a costly formula on a stack of leaves, so that it is compiled once for each shape.

`leafwise` traces once for each shape too, but leaves XLA a copy for each leaf. That is right for
elementwise work, which fuses with its neighbours, and wrong for loops and factorizations.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graftax._core.kernel.batches import Row
from graftax._core.kernel.meshes import auto_sharded
from graftax._core.types import PyTree

# Elements that an accelerator works on at once. This bounds the formula's temporaries.
_LARGEST_BATCH = 2**24


def map_stacked(
    formula: Callable[..., PyTree],
    shared: PyTree,
    rows: Mapping[int, Row],
    kinds: Mapping[int, Hashable],
) -> dict[int, PyTree]:
    """`formula(kind, shared, *row)` for each row, which gives a new value for the row's first item.

    Rows are stacked if they have the same kind, shapes, dtypes and shardings. A result gets the
    dtypes and shardings of what it replaces.

    Args:
        formula: A function for one row. It is a cache key, so define it at a module's top level.
        shared: Numbers and arrays that all rows get.
        rows: Arrays, or trees of them, by any index.
        kinds: Static options, by the same index.
    """
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    for index, row in rows.items():
        arrays, structure = jax.tree.flatten(row)
        groups[kinds[index], structure, *map(jax.typeof, arrays)].append(index)
    results: dict[int, PyTree] = {}
    for group in groups.values():
        outputs = _map(formula, kinds[group[0]], shared, [rows[index] for index in group])
        results.update(zip(group, outputs, strict=True))
    return results


@functools.partial(jax.jit, static_argnums=(0, 1))
def _map(
    formula: Callable[..., PyTree], kind: Hashable, shared: PyTree, rows: Sequence[Row]
) -> Any:
    def run(shared: PyTree, rows: Sequence[Row]) -> list[PyTree]:
        def one(row: Row) -> PyTree:
            # Complex leaves meet real hyperparameters.
            with jax.numpy_dtype_promotion("standard"):
                new = formula(kind, shared, *row)
            return jax.tree.map(lambda x, old: x.astype(old.dtype), new, row[0])

        if len(rows) == 1:
            return [one(rows[0])]
        stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), *rows)
        size = sum(x.size for x in jax.tree.leaves(rows[0]))
        stacks, structure = jax.tree.flatten(_in_batches(one, stack, len(rows), size))
        return [jax.tree.unflatten(structure, x) for x in zip(*map(_unstack, stacks), strict=True)]

    return auto_sharded(run, shared, rows, like=[row[0] for row in rows])


@jax.custom_jvp
def _unstack(stack: Array) -> tuple[Array, ...]:
    """`jnp.unstack`, at positions that the compiler cannot see.

    XLA fuses each slice into whatever reads it. With constant positions no two of those kernels
    are the same, and compiling them all takes longer than not stacking at all.
    """
    positions = list(np.arange(len(stack), dtype=np.int32))
    positions = lax.fori_loop(0, 2, lambda _, listed: listed[::-1], positions)
    return tuple(
        lax.dynamic_index_in_dim(stack, i, keepdims=False, allow_negative_indices=False)
        for i in positions
    )


@_unstack.defjvp
def _unstack_jvp(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    # Transposed, each hidden slice would fill a whole stack.
    return _unstack(*primals), jnp.unstack(*tangents)


def _in_batches(one: Callable[[Row], PyTree], stack: Row, count: int, size: int) -> PyTree:
    """`vmap(one)(stack)`, a batch at a time, with each result written over what it replaces."""
    # A CPU is fastest while one row stays in its cache. An accelerator needs many to be kept busy.
    most = 1 if jax.default_backend() == "cpu" else max(_LARGEST_BATCH // max(size, 1), 1)
    # A divisor of the count leaves no remainder, which would be compiled apart.
    batch = next(n for n in range(min(most, count), 0, -1) if count % n == 0)
    if batch == count:
        return jax.vmap(one)(stack)

    def replace(i: Array, first: PyTree) -> PyTree:
        at: dict[str, Any] = {"start_index": i * batch, "axis": 0, "allow_negative_indices": False}
        take = functools.partial(lax.dynamic_slice_in_dim, slice_size=batch, **at)
        rows = jax.tree.map(take, (first, *stack[1:]))
        if batch == 1:
            new = jax.tree.map(lambda x: x[None], one(jax.tree.map(lambda x: x[0], rows)))
        else:
            new = jax.vmap(one)(rows)
        return jax.tree.map(functools.partial(lax.dynamic_update_slice_in_dim, **at), first, new)

    return lax.fori_loop(0, count // batch, replace, stack[0])
