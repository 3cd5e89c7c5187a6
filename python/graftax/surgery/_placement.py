"""Give an array the type and the devices that a state needs it to have."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, Sharding

from graftax._core.kernel.resharding import same_spec
from graftax._core.numerics import cast_like
from graftax.surgery._model import dtype_of, is_weak


def is_key(dtype: Any) -> bool:
    """Whether a dtype is that of a PRNG key."""
    return not isinstance(dtype, np.dtype) and bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def sharding_of(leaf: Any) -> Sharding | None:
    """The devices that an array or a `ShapeDtypeStruct` was put on, if it was put anywhere."""
    if isinstance(leaf, jax.core.Tracer) or (isinstance(leaf, Array) and not leaf.committed):
        return None
    sharding: Sharding | None = getattr(leaf, "sharding", None)
    abstract = isinstance(sharding, NamedSharding) and not isinstance(
        sharding.mesh, jax.sharding.Mesh
    )
    return None if abstract else sharding


def named_sharding(leaf: Any) -> NamedSharding | None:
    """How a leaf is sharded on a mesh. A tracer tells that only for Explicit axes."""
    source = jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
    sharding = getattr(source, "sharding", None)
    if isinstance(sharding, NamedSharding) and sharding.mesh.axis_names:
        return None if sharding.mesh.manual_axes else sharding
    return None


def placed(array: Any, sharding: Sharding | None) -> Array:
    """`array` on the devices of `sharding`. It is the same object if it is there already."""
    if sharding is None:
        return array if isinstance(array, Array) else jnp.asarray(array)
    have = sharding_of(array)
    if isinstance(have, NamedSharding) and isinstance(sharding, NamedSharding):
        there = have.mesh == sharding.mesh and same_spec(have.spec, sharding.spec)
        there = there and have.memory_kind == sharding.memory_kind
    else:
        there = have == sharding
    result: Array = array if there else jax.device_put(array, sharding)
    return result


def typed_like(array: Array, like: Any) -> Array:
    """`array` with the dtype and weak type of `like`. Integers become a PRNG key if `like` is."""
    if array.dtype == dtype_of(like) and is_weak(array) == is_weak(like):
        return array
    want = jax.typeof(like)
    if is_key(want.dtype) and not is_key(array.dtype):
        kinds: list[Any] = []
        jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), like)
        key: Array = jax.random.wrap_key_data(array, impl=kinds[0])
        return key
    result: Array = array if is_key(want.dtype) else cast_like(array, like)
    return result
