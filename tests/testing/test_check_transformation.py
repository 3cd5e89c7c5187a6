"""A sound home-made transformation passes, and each planted fault is put down to its clause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import graftax as gx
from graftax.testing import ContractError, check_transformation


def average(start=jnp.zeros_like, shape=lambda m: m, cast=True):
    def move(m, g):
        new = (m.astype(jnp.float32) + g.astype(jnp.float32)) / 2
        return new.astype(m.dtype) if cast else new

    def update(grads, state, params=None):
        state = jax.tree.map(move, state, grads)
        return jax.tree.map(lambda m: -shape(m.astype(jnp.float32)) / 8, state), state

    return gx.GradientTransformation(lambda params: jax.tree.map(start, params), update)


def test_a_sound_transformation_passes():
    check_transformation(gx.chain(average()))


def test_extra_arguments_come_from_the_caller():
    def update(grads, state, params=None, *, value):
        return jax.tree.map(lambda g: g * value.astype(g.dtype), grads), state

    tx = gx.GradientTransformation(gx.init_empty_state, update)
    check_transformation(tx, clauses=[3], extra_args=lambda loss, p: {"value": loss(p)})
    with pytest.raises(ContractError, match="value"):
        check_transformation(tx, clauses=[3])


def doubled_in_a_loop(m):
    """The carry starts the same on every device, and then differs."""
    return jax.lax.fori_loop(0, 2, lambda _, total: total + m, jnp.zeros(m.shape))


@pytest.mark.parametrize(
    ("clause", "tx", "symptom"),
    [
        (2, gx.chain(average(shape=doubled_in_a_loop)), "carry input and carry output"),
        (2, gx.chain(average(shape=lambda m: jnp.asarray(np.sign(m)))), "TracerArrayConversion"),
        (2, gx.chain(average(shape=lambda m: jnp.sqrt(m * m))), "grad .* zero gradients"),
        (3, gx.chain(average(cast=False)), r"dense/bias from bfloat16\[4\] to float32\[4\]"),
        (4, gx.chain(average(start=lambda p: p)), "params/dense/bias share a buffer"),
        (5, gx.chain(average(shape=lambda m: m / jnp.abs(m))), "zero gradients: not finite"),
        (6, average(), r"\(1, 4\) gradient .* is accepted. gx.chain"),
        (8, average(), "pickle|local"),
    ],
)
def test_a_planted_fault_is_put_down_to_its_clause(clause, tx, symptom):
    with pytest.raises(ContractError, match=f"Clause {clause} is broken.*({symptom})") as caught:
        check_transformation(tx, clauses={clause, 4})
    assert list(caught.value.broken) == [clause]


def test_a_clause_that_it_cannot_check_is_refused():
    with pytest.raises(ValueError, match=r"some of \[2, 3, 4, 5, 6, 8\]"):
        check_transformation(gx.identity(), clauses=[1])
