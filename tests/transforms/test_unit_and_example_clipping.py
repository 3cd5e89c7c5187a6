import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import graftax as gx
from support.compare import assert_close, layout
from support.training import make

PER_EXAMPLE = ["per_example_global_norm_clip", "per_example_layer_norm_clip"]


@pytest.mark.sample("shape2-*", "shape9-*")
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *((s, None) for s in [(), (3,), (1, 3), (3, 1), (2, 3), (2, 1, 4), (1, 2, 3, 2), (2,) * 5]),
        ((2, 3), -1),
        ((2, 3, 2), (0, 2)),
    ],
)
def test_units_are_optax_s(shape, axis):
    def results(lib, g, p):
        size = lib.transforms.unitwise_norm(g, axis)
        clipped = lib.adaptive_grad_clip(0.9, axis=axis).update(g, lib.EmptyState(), p)[0]
        return size, clipped, lib.transforms.unitwise_clip(size, abs(p), g)

    g, p = make([shape, shape])
    compute = jax.jit(results, static_argnums=0)
    assert_close(compute(gx, g, p), compute(optax, g, p), 1e-6)


@pytest.mark.parametrize(("shape", "axis"), [((2,) * 6, None), ((3,), 1)])
def test_a_leaf_without_such_units_is_named(shape, axis):
    params = make({"fine": (2, 2), "odd": shape})
    with pytest.raises(ValueError, match=r"adaptive_grad_clip: 'odd' has shape .*axis"):
        gx.adaptive_grad_clip(0.1, axis=axis).update(params, gx.EmptyState(), params)


def test_unit_norms_do_not_broadcast():
    with pytest.raises(ValueError, match=r"max_norm has shape \(1, 3\) but grad .*\(2, 3\)"):
        gx.transforms.unitwise_clip(jnp.ones((2, 3)), jnp.ones((1, 3)), jnp.ones((2, 3)))


def test_float16_units_and_examples_do_not_overflow():
    g, want = jnp.array([300, 400], jnp.float16), jnp.array([0.6, 0.8])
    assert gx.transforms.unitwise_norm(g).tolist() == [500, 500]
    assert_close(gx.adaptive_grad_clip(0.002).update(g, gx.EmptyState(), g)[0], want, 1e-3)
    for name in PER_EXAMPLE:
        assert_close(getattr(gx, name)(g[None], 1.0)[0], want, 1e-3)


@pytest.mark.parametrize(
    ("name", "options"), [*((name, ()) for name in PER_EXAMPLE), (PER_EXAMPLE[1], (False,))]
)
def test_per_example_sums_and_counts_are_optax_s(name, options):
    grads = make({"w": (8, 2, 3), "b": (8, 3), "gain": (8,)})
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        ours = jax.jit(lambda g, limit: getattr(gx, name)(g, limit, *options))(grads, 3.0)
    theirs = jax.jit(lambda g: getattr(optax, name)(g, 3.0, *options))(grads)
    assert_close(ours, theirs, 1e-6)
    assert layout(ours) == layout(theirs)


@pytest.mark.parametrize("name", PER_EXAMPLE)
class TestPerExample:
    def test_zero_gradients_have_a_finite_slope(self, name):
        slope = jax.grad(lambda g: getattr(gx, name)(g, 1.0)[0].sum())(jnp.zeros((2, 2)))
        assert slope.tolist() == [[1, 1], [1, 1]]

    def test_odd_leaves_and_empty_batches_do_no_harm(self, name):
        clip = getattr(gx, name)
        whole = np.zeros((2, 3), jax.dtypes.float0)
        total, _ = clip({"g": jnp.array([4.0, 0.5]), "none": None, "whole": whole}, 1.0)
        assert (total["g"], total["none"], total["whole"].shape) == (1.5, None, (3,))
        assert clip({}, 1.0)[0] == {}
        assert clip(jnp.ones((0, 2)), 1.0)[0].tolist() == [0, 0]

    def test_an_example_with_a_nan_does_not_pass_unclipped(self, name):
        assert np.isnan(getattr(gx, name)(jnp.array([[np.nan, 100.0]]), 1.0)[0]).all()

    @pytest.mark.parametrize("shape", [(1, 3), ()])
    def test_a_leaf_with_another_batch_is_named(self, name, shape):
        with pytest.raises(ValueError, match=r"'a' has shape \(4, 3\) and 'b' has shape"):
            getattr(gx, name)(make({"a": (4, 3), "b": shape}), 1.0)

    def test_a_negative_limit_is_refused(self, name):
        with pytest.raises(ValueError, match="l2_norm_clip must be at least 0"):
            getattr(gx, name)(jnp.ones((2, 2)), -1.0)
