import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import graftax as gx
from losses.cases import CASES, EXAMPLES, SHAPE, WHERE, inputs
from support.compare import assert_close

every_case = pytest.mark.parametrize("case", CASES, ids=str)
# It keeps drawn values off the kinks, where either side's slope is right.
JITTER = inputs(7)[0] / 100


def expected(case, x, y):
    value, by_x, by_y = case.theirs(x, y)
    if case.variant in ("masked", "examples"):
        # optax's slope for a masked label is 0 * inf.
        kept = WHERE if case.variant == "masked" else EXAMPLES[..., None]
        by_y = np.where(np.isnan(by_y) & ~kept, 0, by_y)
    return value, by_x, by_y


def test_every_loss_has_a_case():
    untested = {"convex_kl_divergence", "ctc_loss_with_forward_probs"}
    assert {case.name for case in CASES} == set(gx.losses.__all__) - untested
    assert gx.losses.convex_kl_divergence is gx.losses.generalized_kl_divergence


@pytest.mark.sample("softmax_cross_entropy-default", "softmax_cross_entropy-masked")
@every_case
@settings(max_examples=12)
@given(
    x=arrays(np.float32, SHAPE, elements=st.floats(-8, 8, width=32)),
    y=arrays(np.float32, SHAPE, elements=st.floats(2**-5, 1 - 2**-5, width=32)),
)
def test_values_and_gradients_agree(case, x, y):
    assert_close(case.ours(x + JITTER, y), expected(case, x + JITTER, y), atol=5e-6)


@pytest.mark.sample(
    "softmax_cross_entropy-default", "softmax_cross_entropy-masked", "*integer_labels-default"
)
@every_case
def test_values_and_gradients_agree_on_logits_of_ten_thousand(case):
    x, y = inputs(0)
    x *= 2500
    # With soft labels, optax's focal loss keeps only three digits here in float32.
    wide = str(case) == "sigmoid_focal_loss-default"
    with jax.enable_x64(wide):
        want = jax.device_get(expected(case, x.astype(float) if wide else x, y))
    assert_close(case.ours(x, y), want, atol=5e-6)


def test_dice_loss_takes_probabilities_under_jit_too():
    x, y = inputs(0)
    loss = jax.jit(lambda x: gx.losses.dice_loss(jax.nn.softmax(x), y, apply_softmax=False))
    assert_close(loss(x), jax.jit(optax.losses.dice_loss)(x, y))


@pytest.mark.sample("False-softmax_cross_entropy-*")
@every_case
@pytest.mark.parametrize("x64", [False, True])
def test_result_dtypes_agree(case, x64):
    with jax.enable_x64(x64):
        for dtypes in [(jnp.bfloat16,) * 2, (jnp.float16, jnp.float32)][: 2 - x64]:
            x, y = (jax.ShapeDtypeStruct(SHAPE, dtype) for dtype in dtypes)
            ours, theirs = (jax.eval_shape(case.function(lib), x, y) for lib in (gx, optax))
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


@pytest.mark.full
def test_values_agree_in_float64():
    # JAX 0.10 reuses part of a trace of optax's ctc_loss that was made with x64 off.
    jax.clear_caches()
    with jax.enable_x64():
        cases = {case.name: case for case in CASES}
        ours, theirs = (
            jax.jit(lambda x, y, lib=lib: {n: c.function(lib)(x, y) for n, c in cases.items()})
            for lib in (gx, optax)
        )
        assert_close(ours(*inputs(1, np.float64)), theirs(*inputs(1, np.float64)), rtol=1e-9)
