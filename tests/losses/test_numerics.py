import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from graftax import losses
from losses.cases import CASES, EXAMPLES, INDICES, SHAPE, WHERE, inputs
from support.compare import assert_close
from support.devices import make_mesh

INF = np.inf


def floats(*values):
    return np.array(values, np.float32)


def with_gradients(loss, *arguments, argnums=0):
    total = jax.value_and_grad(lambda *a: loss(*a).sum(), argnums)
    return jax.jit(total)(*arguments)


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


@pytest.mark.sample("softmax_cross_entropy-default", "cosine_similarity-default")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_zeros_give_finite_values_and_gradients(case):
    zeros = np.zeros(SHAPE, np.float32)
    assert is_finite(case.ours(zeros, zeros))
    assert is_finite(case.ours(inputs(0)[0] * 2500, zeros))


@pytest.mark.sample("*-softmax_cross_entropy-masked")
@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c.variant == "masked" and c.name != "smooth_labels"],
    ids=str,
)
@pytest.mark.parametrize("junk", [np.nan, INF, -INF])
def test_masked_entries_have_no_effect_whatever_they_hold(case, junk):
    x, y = inputs(0)
    got = case.ours(np.where(WHERE, x, junk), np.where(WHERE, y, junk))
    assert_close(got, case.ours(x, y), rtol=0)
    assert not np.asarray(got[1])[~WHERE].any()


@pytest.mark.sample("softmax*")
@pytest.mark.parametrize(
    "loss",
    [
        losses.softmax_cross_entropy,
        losses.poly_loss_cross_entropy,
        losses.kl_divergence,
        losses.generalized_kl_divergence,
        losses.cosine_similarity,
        losses.ranking_softmax_loss,
        lambda x, y, where: losses.softmax_cross_entropy_with_integer_labels(
            x, INDICES - 100, where=where
        ),
    ],
)
def test_a_mask_that_keeps_nothing_gives_zeros(loss):
    masked = functools.partial(loss, where=np.zeros(SHAPE, bool))
    result = with_gradients(masked, *inputs(0), argnums=(0, 1))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(result))


@pytest.mark.sample("softmax_cross_entropy", "kl_divergence")
@pytest.mark.parametrize(
    "loss",
    [
        losses.softmax_cross_entropy,
        losses.safe_softmax_cross_entropy,
        losses.poly_loss_cross_entropy,
        losses.kl_divergence,
        losses.generalized_kl_divergence,
        losses.ranking_softmax_loss,
        losses.make_fenchel_young_loss(jax.nn.logsumexp),
        lambda x, y: losses.kl_divergence_with_log_targets(x, jnp.log(y)),
        lambda x, y: losses.softmax_cross_entropy_with_integer_labels(x, 1),
        lambda x, y: losses.multiclass_hinge_loss(x, 1),
        lambda x, y: losses.multiclass_perceptron_loss(x, 1),
        lambda x, y: losses.multiclass_sparsemax_loss(x, 1),
    ],
)
def test_a_class_whose_logit_is_minus_infinity_is_as_good_as_absent(loss):
    value, slope = with_gradients(loss, floats(-0.5, -1, -INF), floats(0.25, 0.75, 0))
    want, want_slope = with_gradients(loss, floats(-0.5, -1), floats(0.25, 0.75))
    assert_close((value, slope), (want, np.append(want_slope, 0)), rtol=1e-6)


def test_an_impossible_label_costs_infinity_and_a_row_without_labels_nothing():
    logits = floats([0, -INF], [-INF, -INF])
    assert losses.softmax_cross_entropy(logits, floats([0, 1], [0, 0])).tolist() == [INF, 0]


@pytest.mark.parametrize(
    "loss", [losses.sigmoid_binary_cross_entropy, losses.sigmoid_focal_loss, losses.sparsemax_loss]
)
def test_an_infinite_logit_on_the_right_side_costs_nothing(loss):
    assert_close(with_gradients(loss, floats(INF, -INF), floats(1, 0)), (0, floats(0, 0)))


@pytest.mark.full
def test_a_nan_is_not_hidden():
    x, y = inputs(0)
    x[0, 0, 0] = np.nan
    for case in CASES:
        if case.name != "smooth_labels" and case.variant == "default":
            assert np.isnan(case.ours(x, y)[0]).any(), case


def test_a_common_offset_of_the_logits_costs_no_digits():
    got = losses.softmax_cross_entropy_with_integer_labels(floats(1e7, 1e7), 0)
    assert got == pytest.approx(np.log(2))


def test_log_cosh_keeps_its_digits_for_small_errors():
    errors = floats(1e-6, -1e-3, 0.5, 1, -20)
    want = np.log(np.cosh(errors.astype(np.longdouble))).astype(float)
    np.testing.assert_allclose(losses.log_cosh(errors), want, rtol=1e-5)


@pytest.mark.parametrize("loss", [losses.l2_loss, losses.huber_loss, losses.log_cosh])
def test_curvature_at_the_minimum_is_one(loss):
    assert jax.jit(jax.hessian(loss))(0.0) == pytest.approx(1)


def test_a_logit_of_zero_is_no_kink():
    loss = functools.partial(losses.sigmoid_binary_cross_entropy, labels=0.25)
    assert jax.jit(jax.value_and_grad(jax.grad(loss)))(0.0) == (0.25, 0.25)


def test_huber_loss_with_an_infinite_delta_is_l2_loss():
    assert losses.huber_loss(floats(4), delta=INF) == 8


@pytest.mark.parametrize("size", [1e-30, 1e30, 8e37])
def test_cosine_does_not_depend_on_length(size):
    assert losses.cosine_similarity(floats(3, 4) * size, floats(1, 0)) == pytest.approx(0.6)


@pytest.mark.full
@pytest.mark.parametrize("degree", [1, 1.5, 3])
def test_triplet_distances_are_norms_of_any_degree(degree):
    anchor, positive, negative = inputs(0)[0][0]
    near, far = (np.linalg.norm(anchor - x, degree) for x in (positive, negative))
    loss = functools.partial(losses.triplet_margin_loss, norm_degree=degree, margin=20.0, eps=0.0)
    assert jax.jit(loss)(anchor, positive, negative) == pytest.approx(near - far + 20)
    assert is_finite(with_gradients(loss, anchor, anchor, negative))


@pytest.mark.parametrize("labels", [[0, 1, 2], [0, 0, 0]])
def test_ntxent_is_zero_without_a_pair_or_without_a_rival(labels):
    got = with_gradients(losses.ntxent, inputs(0)[0][0], np.array(labels))
    assert_close(got, (0, np.zeros((3, 4))))


def test_dice_without_smoothing_is_zero_for_an_absent_class_that_is_not_predicted():
    loss = functools.partial(losses.binary_dice_loss, smooth=0.0, apply_sigmoid=False)
    assert_close(with_gradients(loss, floats([0, 0]), floats([0, 0])), (0, floats([0, 0])))


def test_smoothing_counts_the_classes_of_a_mask_that_broadcasts():
    got = losses.smooth_labels(floats([1, 0], [1, 0]), 0.5, where=np.array([[True], [False]]))
    assert got.tolist() == [[0.75, 0.25], [0.5, 0]]


def test_sparsemax_loss_takes_minus_one_for_the_negative_class():
    assert losses.sparsemax_loss(floats(2, 2), np.array([-1, 0])).tolist() == [2, 2]


def test_fenchel_young_arguments_reach_the_maximum():
    loss = losses.make_fenchel_young_loss(lambda s, scale=1: scale * jax.nn.logsumexp(s))
    for got in loss(floats(0, 0), floats(1, 0), 3.0), loss(floats(0, 0), floats(1, 0), scale=3.0):
        assert got == pytest.approx(3 * np.log(2))


@pytest.mark.sample("softmax*")
@pytest.mark.parametrize(
    "name",
    [
        "softmax_cross_entropy_with_integer_labels",
        "multiclass_hinge_loss",
        "multiclass_sparsemax_loss",
    ],
)
def test_a_label_that_is_no_class_is_never_learned_as_one(name):
    scores = np.random.default_rng(0).normal(size=(4, 200)).astype(np.float32)
    loss, labels = getattr(losses, name), np.array([100, -100, -1, 200])

    @jax.jit
    def with_slopes(scores, labels):
        return loss(scores, labels), jax.grad(lambda x: loss(x, labels).sum())(scores)

    values, slopes = jax.device_get(with_slopes(scores, labels))
    np.testing.assert_allclose(values[0], getattr(optax.losses, name)(scores, labels)[0], 1e-5)
    assert np.isnan(values).tolist() == [False, True, True, True]
    assert np.any(slopes, -1).tolist() == [True, False, False, False]
    with pytest.raises(ValueError, match=r"holds -100, which is no class.*labels >= 0"):
        loss(scores, labels)


@pytest.mark.sample("softmax_cross_entropy-*")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "loss",
    [
        losses.softmax_cross_entropy,
        losses.kl_divergence,
        losses.cosine_similarity,
        losses.binary_dice_loss,
        lambda x, y: losses.softmax_cross_entropy_with_integer_labels(x / 300, np.array([1])),
        lambda x, y: losses.triplet_margin_loss(x / 8, y, x / 16),
        lambda x, y: losses.l2_loss(x[0, :2]),
    ],
)
def test_16_bit_inputs_are_rounded_once(loss, dtype):
    # Their squares, and a sum of that many ones, overflow float16.
    x = np.random.default_rng(0).uniform(299, 301, (1, 100_000)).astype(dtype)
    y = np.full(x.shape, 2.0**-13, dtype)
    want = jax.jit(loss)(x.astype(np.float32), y.astype(np.float32))
    got = jax.jit(loss)(x, y)
    assert got.dtype == dtype
    assert is_finite(got)
    assert_close(got, want, rtol=float(jnp.finfo(dtype).eps) / 2)


@pytest.mark.usefixtures("strict_promotion")
def test_nothing_relies_on_implicit_promotion():
    def all_losses(x, y):
        return [
            losses.softmax_cross_entropy(x, y, where=EXAMPLES),
            losses.softmax_cross_entropy_with_integer_labels(x, INDICES, where=WHERE),
            losses.sigmoid_focal_loss(x, y, alpha=0.25),
            losses.kl_divergence(x, y[0, 0], where=WHERE[0]),
            losses.cosine_distance(x, y[0, 0]),
            losses.ntxent(x[0], INDICES[0]),
            losses.multiclass_hinge_loss(x, INDICES),
            losses.multiclass_sparsemax_loss(x, INDICES),
            losses.dice_loss(x, y, class_weights=y[0, 0]),
            losses.multiclass_generalized_dice_loss(x, y),
            losses.ctc_loss(x, ~EXAMPLES, INDICES, ~EXAMPLES),
        ]

    results = jax.eval_shape(all_losses, inputs(0, jnp.bfloat16)[0], inputs(0)[1])
    assert {r.dtype.name for r in results} == {"bfloat16", "float32"}


def test_a_batch_on_an_explicit_mesh_stays_sharded():
    mesh = make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))

    def all_losses(x, y, labels):
        return [
            losses.softmax_cross_entropy(x, y, where=y > 0.1),
            losses.softmax_cross_entropy_with_integer_labels(x, labels, where=labels > 0),
            losses.sigmoid_focal_loss(x, y),
            losses.kl_divergence(x, y),
            losses.cosine_distance(x, y),
            losses.multiclass_hinge_loss(x, labels),
            losses.multiclass_sparsemax_loss(x, labels),
            losses.dice_loss(x, y),
            losses.ctc_loss(x, labels < 0, labels, labels < 0),
        ]

    with jax.set_mesh(mesh):
        results = jax.eval_shape(all_losses, *jax.device_put((*inputs(0), INDICES), jax.P("data")))
    assert {r.sharding.spec[0] for r in results} == {"data"}
