import jax
import jax.numpy as jnp
import pytest

from graftax._core.kernel import stacks
from support.compare import assert_close
from support.devices import devices
from support.training import make


def formula(power, shift, first, other):
    return {"x": first["x"] ** power + other.sum() + shift}


def both_ways(rows, kinds):
    stacked = stacks.map_stacked(formula, 0.5, rows, kinds)
    return stacked, {i: formula(kinds[i], 0.5, *row) for i, row in rows.items()}


def some_rows():
    shapes = [(2, 3)] * 8 + [(3,)]
    rows = make({i: [{"x": shape}, (2,)] for i, shape in enumerate(shapes)})
    return rows, {i: 2 if i in (1, 4) else 3 for i in rows}


@pytest.mark.parametrize(("backend", "elements"), [("cpu", 99), ("gpu", 99), ("gpu", 32)])
def test_each_row_gets_its_own_result_however_the_stack_is_cut(monkeypatch, backend, elements):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(stacks, "_LARGEST_BATCH", elements)
    stacks._map.clear_cache()
    assert_close(*both_ways(*some_rows()))
    stacks._map.clear_cache()


def test_derivatives_pass_through_the_stack():
    rows, kinds = some_rows()

    def total(rows, way):
        return sum(jnp.sum(jnp.sin(x)) for x in jax.tree.leaves(both_ways(rows, kinds)[way]))

    slope = jax.jit(jax.grad(total), static_argnums=1)
    assert_close(slope(rows, 0), slope(rows, 1))


@pytest.mark.usefixtures("strict_promotion")
def test_stacks_can_be_mapped_and_split_over_devices():
    rows, kinds = some_rows()
    batch = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), rows)
    mesh, split = jax.sharding.Mesh(devices(2), "batch"), jax.sharding.PartitionSpec("batch")
    mapped = jax.vmap(lambda rows: both_ways(rows, kinds))
    assert_close(*jax.jit(jax.shard_map(mapped, mesh=mesh, in_specs=split, out_specs=split))(batch))


def test_a_result_has_the_dtype_of_what_it_replaces():
    dtypes = dict(enumerate([jnp.bfloat16, jnp.float32, jnp.bfloat16]))
    rows = {i: ({"x": jnp.ones(2, dtype)}, jnp.ones(2)) for i, dtype in dtypes.items()}
    stacked, _ = both_ways(rows, dict.fromkeys(rows, 1))
    assert {i: result["x"].dtype for i, result in stacked.items()} == dtypes
