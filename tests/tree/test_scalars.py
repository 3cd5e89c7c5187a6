"""A number that `set` puts in place of an array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from graftax import tree
from support.devices import make_mesh


def put(old, value):
    return tree.set({"x": old}, x=value)["x"]


@pytest.mark.parametrize("value", [3, 3.0, np.float64(3), np.int8(3), jnp.asarray(3.0)], ids=repr)
@pytest.mark.parametrize(
    "old",
    [
        jnp.asarray(1.0),
        jnp.asarray(1),
        jnp.float32(1),
        jnp.ones((2, 3), jnp.bfloat16),
        jnp.uint32(1),
        jnp.complex64(1),
        jax.device_put(jnp.asarray(1.0), jax.devices()[0]),
    ],
    ids=lambda old: str(jax.typeof(old)),
)
def test_a_scalar_is_indistinguishable_to_jit(old, value):
    new = put(old, value)
    assert jax.typeof(new) == jax.typeof(old)
    assert (new.sharding, new.committed) == (old.sharding, old.committed)
    assert np.all(np.asarray(new) == 3)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int32", 0.5),
        ("int32", 2**31),
        ("int32", float("nan")),
        ("int32", float("inf")),
        ("uint8", -1),
        ("bool", 2),
        ("float16", 1e6),
        ("float16", 1e-10),
        ("float32", 1j),
        pytest.param("float32", 10**400, id="huge"),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_refused(dtype, value):
    with pytest.raises(ValueError, match=f"'x'.*{dtype}, cannot hold"):
        put(jnp.zeros((), dtype), value)


def test_the_edges_of_a_dtype_are_accepted():
    assert put(jnp.uint32(0), 2**32 - 1) == np.uint32(2**32 - 1)
    assert put(jnp.float32(0), float("inf")) == jnp.inf
    assert put(jnp.asarray(False), True)


def test_a_prng_key_is_not_overwritten_with_a_number():
    with pytest.raises(ValueError, match="cannot hold"):
        put(jax.random.key(0), 1)


def test_arrays_and_other_values_are_stored_as_given():
    array = jnp.ones(2, jnp.int8)
    assert put(jnp.float32(0), array) is array
    assert put(jnp.float32(0), None) is None
    assert put(1, 0.5) == 0.5


def test_numpy_arrays_stay_numpy():
    assert repr(put(np.zeros(2, np.float16), 1)) == repr(np.ones(2, np.float16))
    assert repr(put(np.int16(0), 1)) == repr(np.int16(1))


def test_tracers_are_replaced_and_replace():
    assert jax.jit(lambda old: put(old, 2))(jnp.bfloat16(0)).dtype == jnp.bfloat16
    new = jax.jit(put)(jnp.float32(0), 0.5)
    assert (new, new.weak_type) == (0.5, False)
    with pytest.raises(ValueError, match="a traced float32"):
        jax.jit(put)(jnp.int32(0), 0.5)


@pytest.mark.parametrize("weak", [False, True])
def test_an_abstract_array_lends_its_type(weak):
    new = put(jax.ShapeDtypeStruct((2,), jnp.float32, weak_type=weak), 2)
    assert (new.tolist(), new.dtype, new.weak_type) == ([2, 2], jnp.float32, weak)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_scalar_takes_the_sharding_of_a_mesh(kind):
    mesh = make_mesh((4,), ("d",), axis_types=(kind,))
    for old, spec in (jnp.zeros(4), ["d"]), (jnp.float32(0), []), (jnp.asarray(0.0), []):
        old = jax.device_put(old, NamedSharding(mesh, PartitionSpec(*spec)))
        abstract = jax.ShapeDtypeStruct(
            old.shape, old.dtype, sharding=old.sharding, weak_type=old.weak_type
        )
        for new in put(old, 2), put(abstract, 2):
            assert (new.sharding, jax.typeof(new)) == (old.sharding, jax.typeof(old))
            assert np.all(np.asarray(new) == 2)
