import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from graftax import perturbations
from graftax.perturbations import Normal, make_perturbed_fun
from support.compare import assert_close

KEY = jax.random.key(0)


def one_hot_argmax(x):
    return jax.nn.one_hot(x.argmax(), len(x), dtype=x.dtype)


def tree_function(tree):
    return {"best": tree["a"].argmax(), "smooth": jnp.sin(tree["a"]) * tree["b"]}


@functools.cache
def with_derivatives(library, noise, use_baseline):
    f = library.make_perturbed_fun(tree_function, 16, 0.5, getattr(library, noise)(), use_baseline)

    def run(key, x):
        return f(key, x), jax.jacrev(f, 1)(key, x), jax.hessian(lambda x: f(key, x)["best"])(x)

    return jax.jit(run)


@pytest.mark.full
@pytest.mark.parametrize(("noise", "use_baseline"), [("Gumbel", True), ("Normal", False)])
@settings(max_examples=20)
@given(x=arrays(np.float32, 4, elements=st.floats(-3, 3, width=32)), seed=st.integers(0, 99))
def test_one_key_gives_the_values_and_derivatives_of_optax(noise, use_baseline, x, seed):
    ours, theirs = (
        with_derivatives(library, noise, use_baseline)(
            jax.random.key(seed), {"a": x[:3], "b": x[3]}
        )
        for library in (perturbations, optax.perturbations)
    )
    assert_close(ours, theirs, atol=1e-5)


@pytest.mark.sample("float32")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_argmax_under_gumbel_noise_is_a_softmax_even_with_a_masked_logit(dtype):
    f = functools.partial(make_perturbed_fun(one_hot_argmax, 40_000, 1.0), KEY)
    x = np.array([0.5, 0, -1, -np.inf], np.float32)
    value, jacobian = jax.jit(lambda x: (f(x), jax.jacrev(f)(x)))(x.astype(dtype))
    assert value.dtype == dtype
    p = np.exp(x) / np.exp(x).sum()
    assert_close((value, jacobian), (p, np.diag(p) - np.outer(p, p)), rtol=0, atol=0.02)


def test_derivatives_by_x_sigma_and_a_closure_are_those_of_the_expectation():
    def expectation(x, sigma, factor):
        # It is factor * (x^2 + sigma^2).
        return make_perturbed_fun(lambda x: factor * x**2, 200_000, sigma, Normal())(KEY, x)

    got = jax.jit(jax.grad(expectation, (0, 1, 2)))(1.0, 0.5, 3.0)
    assert_close(got, (6.0, 3.0, 1.25), rtol=0.05)


@pytest.mark.full
def test_a_baseline_that_is_not_finite_is_left_out():
    def run(use_baseline):
        f = make_perturbed_fun(lambda x: jnp.log(abs(x)), 8, use_baseline=use_baseline)
        return jax.jit(jax.value_and_grad(f, 1))(KEY, 0.0)

    assert_close(run(True), run(False))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="num_samples must be"):
        make_perturbed_fun(abs, num_samples=0)
    with pytest.raises(ValueError, match="sigma must be above 0"):
        make_perturbed_fun(abs, sigma=0.0)
    with pytest.raises(ValueError, match="at 'ids', which is not floating"):
        make_perturbed_fun(tree_function)(KEY, {"a": 1.0, "ids": np.arange(3)})
