import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import graftax as gx
from support.compare import assert_close
from support.training import make


def with_eigenvalues(*values):
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(len(values),) * 2))[0]
    return (basis * values) @ basis.T


MATRIX = with_eigenvalues(5.0, 2.0, 1.0, 0.1)


@pytest.mark.sample("<lambda>[028]-False-*")
@pytest.mark.parametrize(("x64", "tolerance"), [(False, 1e-4), (True, 1e-9)])
@pytest.mark.parametrize(
    "solve",
    [
        lambda lib, a: lib.power_iteration(a),
        lambda lib, a: lib.power_iteration(-a, num_iters=3, key=jax.random.key(1)),
        lambda lib, a: lib.power_iteration(
            lambda v: {"x": a @ v["x"], "y": v["y"] / 2}, v0={"x": a[0], "y": a}
        ),
        lambda lib, a: lib.matrix_inverse_pth_root(a, 4, ridge_epsilon=1e-3)[0],
        lambda lib, a: lib.matrix_inverse_pth_root(a, 2, num_iters=3),
        lambda lib, a: lib.matrix_inverse_pth_root(a[:1, :1], 2)[0],
        lambda lib, a: lib.nnls(a[:, :3], a[:, 3], 7),
        lambda lib, a: lib.nnls(a[:2], a[2:, :3], 7, unroll=2, L=30.0),
        lambda lib, a: jax.grad(lambda a: lib.nnls(a[:, :3], a.sum(0), 7).sum())(a),
    ],
)
def test_numbers_are_optax_s(solve, x64, tolerance):
    with jax.enable_x64(x64):
        ours, theirs = (jax.jit(solve, static_argnums=0)(lib, MATRIX) for lib in (gx, optax))
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize("size", [0.0, 1e-25, 1e25])
def test_power_iteration_works_at_any_scale(size):
    value, vector = gx.power_iteration(size * MATRIX)
    assert_close(value, 5 * size)
    assert_close(jnp.linalg.norm(vector), 1.0)


@pytest.mark.full
def test_roots_of_every_order_are_right_also_when_it_is_traced():
    orders = np.array([1, 2, 3, 5, 6, 12, 16])
    roots, errors = jax.vmap(gx.matrix_inverse_pth_root, (None, 0))(MATRIX, orders)
    want = [with_eigenvalues(*np.array([5.0, 2.0, 1.0, 0.1]) ** (-1 / p)) for p in orders]
    assert_close(list(roots), want)
    assert errors.max() < 1e-5


@pytest.mark.full
def test_the_root_of_a_zero_matrix_is_that_of_its_ridge():
    assert_close(gx.matrix_inverse_pth_root(jnp.zeros((4, 4)), 2)[0], 1e11 * np.eye(4))


def test_nnls_meets_the_conditions_for_a_minimum():
    a, b = make([(8, 5), (8,)])
    x = gx.nnls(a, b, 500)
    assert 0 < np.count_nonzero(x) < 5
    np.testing.assert_allclose(np.minimum(x, a.T @ (a @ x - b)), 0, atol=1e-4)


@pytest.mark.full
def test_nnls_takes_integers_zeros_and_no_columns():
    assert_close(gx.nnls(np.array([[2, 0], [0, 2]]), np.array([1, -1]), 9), np.array([0.5, 0]))
    assert gx.nnls(jnp.zeros((3, 2)), jnp.ones(3), 9).tolist() == [0, 0]
    assert gx.nnls(jnp.zeros((3, 0)), jnp.ones(3), 9).shape == (0,)


@pytest.mark.full
@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize(
    "solve",
    [
        lambda a: gx.power_iteration(a)[0],
        lambda a: gx.matrix_inverse_pth_root(a, 2)[0],
        lambda a: gx.nnls(a, a[0], 50),
    ],
)
def test_16_bit_input_is_worked_on_in_float32(solve):
    half = jnp.asarray(300 * MATRIX, jnp.float16)
    result = solve(half)
    assert result.dtype == jnp.float16
    assert_close(result, solve(half.astype(jnp.float32)), 2**-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gx.power_iteration(jnp.sin), "v0"),
        (lambda: gx.power_iteration(jnp.ones((2, 3))), r"square.*\(2, 3\)"),
        (lambda: gx.power_iteration(MATRIX, v0=jnp.zeros(3)), r"v0.*\(3,\)"),
        (lambda: gx.matrix_inverse_pth_root(MATRIX, 2.5), "p must be a whole number"),
        (lambda: gx.matrix_inverse_pth_root(MATRIX, 0), "p must be above 0"),
        (lambda: gx.nnls(MATRIX, jnp.ones(3), 5), r"\(4, 4\) and \(3,\)"),
        (lambda: gx.nnls(1j * MATRIX, jnp.ones(4), 5), "real"),
        (lambda: gx.nnls(MATRIX, jnp.ones(4), -1), "iters"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
