"""Keep a state's slots in another precision between steps."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graftax._core.align import leaf_paths, structure_of
from graftax._core.errors import first_few
from graftax._core.factory.link import member
from graftax._core.factory.recipe import recipe
from graftax._core.kernel.control import is_traced, like_state
from graftax._core.kernel.resharding import mesh_of
from graftax._core.kernel.settle import settled
from graftax._core.numerics import widen_narrow
from graftax._core.state.components import components
from graftax._core.state.fill import quietly
from graftax._core.state.slots import Global, Inner, Slot, declare, elementwise
from graftax._core.types import GradientTransformation, OptState, Params, Updates
from graftax._core.values import brief
from graftax._native import owners
from graftax._storage.quantized import (
    SMALLEST_QUANTIZED,
    Quantized,
    block_counts,
    encode,
    is_quantized,
)
from graftax._storage.rounding import random_bits, to_bfloat16

_FORMATS = ("float32", "bfloat16", "int8")


@declare(draws=Global(learned=False), inner_state=Inner())
class StoredState(NamedTuple):
    """The state of `store_state`.

    Attributes:
        draws: A uint32 that counts the updates, and so seeds the rounding of the next.
        inner_state: The state of `tx`, with its slots as they are stored.
    """

    draws: Array
    inner_state: OptState


@recipe
def store_state(tx: GradientTransformation, dtype: Any) -> GradientTransformation:
    """Run `tx` in float32, and keep its slots as `dtype` between steps.

    Rounding is random, unbiased and reproducible, so a slow average does not stall. Only declared
    slots with a value for each element are rounded, and none that copies the parameters. `migrate`
    converts to and from the state of `tx` itself.

    Args:
        tx: The optimizer.
        dtype: "int8" keeps arrays of 4,096 elements or more as a `Quantized`, in about 1.1 bytes
            an element. "bfloat16" halves them all. "float32" gives 16-bit parameters a state of
            full precision.

    Examples:
        >>> params = jnp.ones((256, 512))
        >>> state = gx.store_state(gx.adamw(1e-3), "int8").init(params)
        >>> round(sum(x.nbytes for x in jax.tree.leaves(state)) / params.size, 3)
        2.125
    """
    inner, form = member(tx, "store_state: tx"), _format(dtype)

    def stored_start(params: Params, shardings: Sequence[Any] = ()) -> OptState:
        state = _split_as(_wide_start(inner.init, params), params, shardings)
        leaves, structure = jax.tree.flatten(state)
        # Else XLA's interpreter would encode each constant slot while compiling, for seconds.
        zero = jax.lax.optimization_barrier(jnp.zeros((), jnp.float32))
        for i, slot in _storable(state).items():
            if form != "int8":
                leaves[i] = leaves[i].astype(form)
            elif leaves[i].size >= SMALLEST_QUANTIZED:
                first = leaves[i].astype(jnp.float32) + zero
                leaves[i] = encode(first, slot.signed, block_counts(first.shape))
        if form != "float32":
            _warn_of_undeclared(state)
        return jax.tree.unflatten(structure, leaves)

    def init(params: Params) -> StoredState:
        draws, leaves = jnp.zeros((), jnp.uint32), jax.tree.leaves(params)
        eager = all(isinstance(p, jax.Array | np.ndarray) and not is_traced(p) for p in leaves)
        if eager and form != "float32" and any(p.size >= SMALLEST_QUANTIZED for p in leaves):
            # In one program, the float32 state never exists.
            start = functools.partial(stored_start, shardings=list(map(_auto_sharding, leaves)))
            with _unless_values_are_read():
                return StoredState(draws, jax.jit(start, keep_unused=True)(params))
        return StoredState(draws, stored_start(params))

    def update(
        updates: Updates, state: StoredState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, StoredState]:
        stored, structure = jax.tree.flatten(state.inner_state, is_leaf=is_quantized)
        old = jax.tree.unflatten(structure, map(_read, stored))
        _check_form(form, stored, old)
        streams = {i: np.uint32(i) for i, leaf in enumerate(stored) if _is_rounded(leaf)}

        def run() -> tuple[OptState, Updates]:
            result, new = inner.update(widen_narrow(updates), old, params, extra_args)
            return like_state(new, old)[0], result

        if form == "bfloat16":
            with _unless_values_are_read():
                new, result = settled(run, _to_bfloat16, state.draws, streams)
                return result, StoredState(state.draws + 1, new)
        new, result = run()
        leaves, structure = jax.tree.flatten(new)
        for i, stream in streams.items():
            leaves[i] = _write(stored[i], leaves[i], state.draws, stream)
        return result, StoredState(state.draws + 1, jax.tree.unflatten(structure, leaves))

    return GradientTransformation(init, update)


def _unless_values_are_read() -> contextlib.AbstractContextManager[None]:
    """Outside `jit`, a foreign `tx` may branch on its arrays, and then cannot be traced."""
    return contextlib.suppress(jax.errors.JAXTypeError)


def _auto_sharding(param: Any) -> Any:
    """The sharding of a parameter, if its tracer would not tell it."""
    mesh = mesh_of([param])
    return param.sharding if mesh and not mesh.explicit_axes else None


def _split_as(state: OptState, params: Params, shardings: Sequence[Any]) -> OptState:
    """`state`, with each slot that has its parameter's shape under that one's sharding."""
    if not any(shardings):
        return state
    leaves, structure = jax.tree.flatten(state)
    weights = jax.tree.leaves(params)
    for part in components(jax.tree.unflatten(structure, range(len(leaves)))):
        slots = [getattr(part.state, n) for n, kind in part.fields.items() if type(kind) is Slot]
        for slot in slots:
            for n, owner in zip(jax.tree.leaves(slot), owners(params, slot), strict=True):
                if owner and shardings[owner[0]] and leaves[n].shape == weights[owner[0]].shape:
                    leaves[n] = jax.lax.with_sharding_constraint(leaves[n], shardings[owner[0]])
    return jax.tree.unflatten(structure, leaves)


def _format(dtype: Any) -> str:
    try:
        name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in _FORMATS:
        raise ValueError(f"store_state: dtype must be one of {_FORMATS}, but got {brief(dtype)}.")
    return name


def _wide_start(init: Callable[[Params], OptState], params: Params) -> OptState:
    """The first state, with float32 in place of any narrower float."""
    with quietly():
        state = init(params)
        if any(isinstance(part.state, StoredState) for part in components(state)):
            raise ValueError("store_state: tx has a store_state already. Keep one of the two.")
        if any(getattr(p, "dtype", None) == jnp.bfloat16 for p in jax.tree.leaves(params)):
            # First values, such as Adagrad's 0.1, have been rounded. This has all their digits.
            exact = init(widen_narrow(params))
            state = exact if structure_of(exact) == structure_of(state) else state
    return widen_narrow(state)


def _declared(state: OptState) -> dict[int, Any]:
    """What each leaf is, by its position, if its class says so."""
    structure = jax.tree.structure(state)
    numbered = jax.tree.unflatten(structure, range(len(jax.tree.leaves(state))))
    return {
        i: kind
        for part in components(numbered)
        for field, kind in part.fields.items()
        if not isinstance(kind, Inner)
        for i in jax.tree.leaves(getattr(part.state, field))
    }


def _storable(state: OptState) -> dict[int, Slot]:
    """The leaves that can bear rounding. Histories and factorizations cannot."""
    leaves = jax.tree.leaves(state)
    return {
        i: kind
        for i, kind in _declared(state).items()
        if isinstance(kind, Slot)
        and (kind.axes is elementwise or kind.mean_of)
        and not (kind.exact or kind.copies_params or kind.history)
        and jnp.issubdtype(leaves[i].dtype, jnp.floating)
    }


def _warn_of_undeclared(state: OptState) -> None:
    declared, paths = _declared(state), leaf_paths(state)
    sizes = enumerate(map(np.size, jax.tree.leaves(state)))
    large = [repr(paths[i]) for i, n in sizes if i not in declared and n >= SMALLEST_QUANTIZED]
    if large:
        warnings.warn(
            f"store_state leaves {first_few(large)} exact, because their class does not say what "
            "they hold. Declare it with gx.slots.declare.",
            stacklevel=4,
        )


def _check_form(form: str, stored: list[Any], wide: OptState) -> None:
    """Refuse a state that is kept otherwise, as it would stay so."""
    storable, misfits = _storable(wide), []
    for i, leaf in enumerate(stored):
        has = "int8" if is_quantized(leaf) else "bfloat16" if _is_rounded(leaf) else "float32"
        small = has == "float32" and form == "int8" and np.size(leaf) < SMALLEST_QUANTIZED
        if i in storable and has != form and not small:
            misfits.append(i)
    if misfits:
        paths = leaf_paths(wide)
        raise ValueError(
            f"store_state needs {form} slots, but {first_few([repr(paths[i]) for i in misfits])} "
            "is kept otherwise. Convert the state with gx.migrate(tx, state, params, params)."
        )


def _is_rounded(leaf: Any) -> bool:
    return is_quantized(leaf) or getattr(leaf, "dtype", None) == jnp.bfloat16


def _read(stored: Any) -> Any:
    return stored.decode() if is_quantized(stored) else widen_narrow(stored)


@jax.jit
def _to_bfloat16(draws: Array, x: Array, stream: Array) -> tuple[Array, Array]:
    rounded = to_bfloat16(x, random_bits(x.shape, draws, stream))
    return rounded, rounded.astype(x.dtype)


@jax.jit
def _write(old: Any, x: Array, draws: Array, stream: Array) -> Array | Quantized:
    bits = random_bits(x.shape, draws, stream)
    if not is_quantized(old):
        return to_bfloat16(x, bits)
    new: Quantized = encode(x, old.codes.dtype == jnp.int8, old.block_scales.shape, bits)
    return new
