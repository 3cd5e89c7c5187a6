import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import linear_sum_assignment

from graftax import assignment
from graftax.assignment import hungarian_algorithm

SHAPES = [(4, 4), (3, 5), (5, 3)]
solve = jax.jit(hungarian_algorithm)


def matrices(elements):
    return arrays(np.float32, st.sampled_from(SHAPES), elements=elements, fill=st.nothing())


def chosen(cost):
    rows, columns = map(np.asarray, solve(cost))
    assert len(set(rows)) == len(set(columns)) == min(cost.shape)
    return cost[rows, columns].astype(float)


def all_choices(cost):
    cost = cost.astype(float) if len(cost) <= cost.shape[1] else cost.T.astype(float)
    orders = itertools.permutations(range(cost.shape[1]), len(cost))
    return np.array([cost[range(len(cost)), order] for order in orders])


@given(matrices(st.integers(-2, 2)) | matrices(st.floats(-100, 100, width=32)))
def test_no_assignment_is_cheaper(cost):
    assert chosen(cost).sum() == pytest.approx(all_choices(cost).sum(1).min(), abs=1e-4)


@given(matrices(st.integers(-9, 9) | st.sampled_from([np.inf, np.nan])))
def test_forbidden_pairs_are_as_few_as_can_be(cost):
    def rank(costs):
        return (~np.isfinite(costs)).sum(), costs[np.isfinite(costs)].sum()

    assert rank(chosen(cost)) == min(map(rank, all_choices(cost)))


@given(matrices(st.floats(width=32)))
def test_any_floats_give_an_assignment(cost):
    assert len(chosen(cost)) == min(cost.shape)


@pytest.mark.sample("shape1-hungarian*")
@pytest.mark.parametrize("name", assignment.__all__)
@pytest.mark.parametrize("shape", SHAPES)
def test_pairs_come_in_the_order_of_optax(name, shape):
    ours, theirs = (jax.jit(getattr(lib, name)) for lib in (assignment, optax.assignment))
    for cost in np.random.default_rng(0).normal(size=(20, *shape)):
        np.testing.assert_array_equal(ours(cost), theirs(cost), strict=True)


def test_ties_are_broken_as_in_optax():
    theirs = jax.jit(optax.assignment.hungarian_algorithm)
    for cost in np.random.default_rng(0).integers(0, 3, (50, 4, 4)).astype(np.float32):
        np.testing.assert_array_equal(solve(cost), theirs(cost))


@pytest.mark.full
def test_a_large_batch_agrees_with_scipy():
    costs = np.random.default_rng(0).integers(0, 1000, (4, 60, 70))
    for cost, *pairs in zip(costs, *jax.jit(jax.vmap(hungarian_algorithm))(costs), strict=True):
        assert cost[tuple(pairs)].sum() == cost[linear_sum_assignment(cost)].sum()


@pytest.mark.sample("cost0")
@pytest.mark.parametrize(
    "cost",
    [
        np.array([[1, 0], [0, 1]], np.int32) + 2**30,
        np.array([[1, 0], [0, 1]], np.uint8),
        np.array([[True, False], [False, True]]),
        np.array([[3e38, -3e38], [2e38, 3e38]], np.float32),
        np.array([[0, 1], [np.finfo(np.float32).min, 2]], np.float32),
        np.array([[0, -np.inf], [5, 0]], np.float32),
        np.array([[6e4, -6e4], [6e4, 1]], np.float16),
    ],
)
def test_extreme_costs_of_any_dtype_are_compared_rightly(cost):
    assert solve(cost)[0].tolist() == [1, 0]


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0)])
def test_an_empty_matrix_has_no_pairs(shape):
    assert [x.shape for x in solve(np.zeros(shape))] == [(0,), (0,)]


@pytest.mark.full
@pytest.mark.parametrize("x64", [False, True])
def test_the_matched_cost_can_be_differentiated(x64, strict_promotion):
    with jax.enable_x64(x64):
        slope = jax.jit(jax.grad(lambda cost: cost[hungarian_algorithm(cost)].sum()))(np.eye(2))
    assert slope.tolist() == [[0, 1], [1, 0]]


def test_a_batch_without_vmap_is_refused():
    with pytest.raises(ValueError, match=r"shape \(2, 3, 3\).*jax.vmap"):
        hungarian_algorithm(jnp.zeros((2, 3, 3)))
