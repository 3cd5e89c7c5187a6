"""Arguments of any type, treated as values: copied, compared and printed."""

import functools
import reprlib
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Larger arrays are compared by identity, so that hashing never copies much to the host.
_LARGEST_COMPARED_ARRAY = 4096


def snapshot(value: Any) -> Any:
    """Copy plain containers, so that the caller's later changes cannot reach a transformation."""
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    return tuple(map(snapshot, value)) if isinstance(value, Iterator) else value


def fingerprint(value: Any) -> Hashable:
    """Return a hashable key that is equal for equal values. The caller keeps `value` alive."""
    leaves, structure = jax.tree.flatten(value)
    return structure, tuple(map(_leaf_fingerprint, leaves))


def _leaf_fingerprint(leaf: Any) -> Hashable:
    if isinstance(leaf, int | float | str):
        return leaf
    if isinstance(leaf, np.ndarray | np.generic | jax.Array):
        if isinstance(leaf, jax.core.Tracer) or leaf.size > _LARGEST_COMPARED_ARRAY:
            return "object", id(leaf)
        array: Any = leaf
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(array) if is_key else leaf)
        return str(leaf.dtype), leaf.shape, data.tobytes()
    if is_dtype(leaf):
        return str(np.dtype(leaf))
    if isinstance(leaf, functools.partial):
        return fingerprint((leaf.func, leaf.args, leaf.keywords))
    try:
        hash(leaf)
    except TypeError:
        return "object", id(leaf)
    return "value", leaf


def is_dtype(value: Any) -> bool:
    """Whether `value` is a dtype, or a scalar class that stands for one."""
    if isinstance(value, type):
        return issubclass(value, np.generic) or isinstance(getattr(value, "dtype", None), np.dtype)
    return isinstance(value, np.dtype)


class _Brief(reprlib.Repr):
    def repr_instance(self, x: Any, level: int) -> str:
        if is_dtype(x):
            return str(np.dtype(x))
        if isinstance(x, jax.Array | np.ndarray):
            if x.ndim or isinstance(x, jax.core.Tracer) or not np.issubdtype(_kind(x), np.number):
                return f"{x.dtype}{list(x.shape)}"
            return str(x)
        if hasattr(x, "recipe") or hasattr(getattr(x, "update", None), "recipe"):
            return repr(x)
        return getattr(x, "__name__", None) or super().repr_instance(x, level)


def _kind(array: jax.Array | np.ndarray) -> Any:
    return array.dtype if isinstance(array.dtype, np.dtype) else object


def brief(value: Any) -> str:
    """Show a value on one short line, without the contents of arrays or large trees."""
    return _Brief().repr(value)
