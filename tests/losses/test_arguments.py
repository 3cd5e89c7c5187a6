import jax
import numpy as np
import optax
import pytest

from graftax import losses

X, FLAT, COLUMN = np.ones((3, 4), np.float32), np.ones(3, np.float32), np.ones((3, 1), np.float32)
INDICES = np.arange(3)
with_indices = losses.softmax_cross_entropy_with_integer_labels


@pytest.mark.parametrize(
    "name",
    [
        "huber_loss",
        "log_cosh",
        "hinge_loss",
        "sparsemax_loss",
        "sigmoid_binary_cross_entropy",
        "sigmoid_focal_loss",
        "softmax_cross_entropy",
        "kl_divergence",
        "cosine_distance",
        "ranking_softmax_loss",
        "l2_loss",
        "squared_error",
        "perceptron_loss",
    ],
)
def test_a_column_against_a_flat_batch_is_refused(name):
    for pair in (COLUMN, FLAT), (FLAT, COLUMN):
        with pytest.raises(ValueError, match=rf"^{name}: .*\(3, 1\)"):
            getattr(losses, name)(*pair)


@pytest.mark.parametrize(
    ("name", "a", "b"),
    [
        ("huber_loss", (3, 4), ()),
        ("huber_loss", (3, 4), (3, 1)),
        ("huber_loss", (3, 1), (1, 3)),
        ("huber_loss", (3, 1), (5,)),
        ("huber_loss", (1, 1), (1,)),
        ("sigmoid_binary_cross_entropy", (3, 4), (4,)),
        ("softmax_cross_entropy", (3, 4), (4,)),
        ("softmax_cross_entropy", (4,), (3, 4)),
        ("softmax_cross_entropy", (3, 0), (3, 0)),
        ("softmax_cross_entropy", (0, 3), (0, 3)),
        ("kl_divergence", (3, 4), ()),
        ("cosine_similarity", (3, 1, 4), (3, 4)),
        ("binary_dice_loss", (3, 1), (3,)),
        ("binary_dice_loss", (2, 3, 4), (2, 3, 4, 1)),
        ("dice_loss", (3,), (3,)),
    ],
)
def test_meaningful_shapes_work_as_in_optax(name, a, b):
    a, b = np.ones(a, np.float32), np.ones(b, np.float32)
    ours, theirs = (jax.eval_shape(getattr(lib, name), a, b) for lib in (losses, optax.losses))
    assert ours.shape == theirs.shape


@pytest.mark.parametrize("loss", [losses.multiclass_sparsemax_loss, losses.ntxent])
def test_a_column_of_indices_works_where_it_does_in_optax(loss):
    assert jax.eval_shape(loss, X, INDICES[:, None]) == jax.eval_shape(loss, X, INDICES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.huber_loss(X, FLAT), r"\(3, 4\) and targets has shape \(3,\)"),
        (lambda: losses.softmax_cross_entropy(X, INDICES[:, None]), "one_hot"),
        (lambda: losses.kl_divergence(X, INDICES[:, None]), "one_hot"),
        (lambda: losses.softmax_cross_entropy(COLUMN, X), "logits .* repeated"),
        (lambda: losses.cosine_similarity(X, COLUMN), "targets .* repeated"),
        (lambda: losses.softmax_cross_entropy(X, X, axis=2), "axis=2"),
        (lambda: losses.softmax_cross_entropy(X, X, axis=(1, -1)), "distinct"),
        (lambda: losses.softmax_cross_entropy(X, X, where=X), "where must be boolean"),
        (lambda: losses.softmax_cross_entropy(X, X, where=X[0] > 0), r"where\[None\]"),
        (lambda: with_indices(X, INDICES[:, None]), r"in the shape \(3,\)"),
        (lambda: losses.multiclass_hinge_loss(X, INDICES[:, None]), r"in the shape \(3,\)"),
        (lambda: losses.multiclass_perceptron_loss(np.eye(3), np.eye(3)), "one class index"),
        (lambda: losses.ntxent(X, np.arange(4)), r"\(batch, features\)"),
        (lambda: losses.dice_loss(X, X.T), "the same shape"),
        (lambda: losses.dice_loss(X, X, class_weights=FLAT), r"in the shape \(4,\)"),
        (lambda: losses.dice_loss(X, X, reduction="max"), "reduction must be"),
        (lambda: losses.ctc_loss(X[None], COLUMN, COLUMN.T, COLUMN.T), r"\(batch, frames\)"),
        (lambda: losses.ctc_loss(X[None], *[COLUMN.T] * 3, blank_id=4), "blank_id"),
        (lambda: losses.huber_loss(X, delta=-1), "delta must be at least 0"),
        (lambda: losses.smooth_labels(X, 1.5), "alpha must be in"),
        (lambda: losses.sigmoid_focal_loss(X, X, alpha=-1), "alpha must be in"),
        (lambda: losses.sigmoid_focal_loss(X, X, gamma=-1), "gamma must be at least 0"),
        (lambda: losses.ntxent(X, INDICES, 0.0), "temperature must be above 0"),
        (lambda: losses.triplet_margin_loss(X, X, X, norm_degree=np.inf), "norm_degree"),
    ],
)
def test_a_mistake_is_named_under_jit_too(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)


def test_swapped_arguments_and_soft_labels_for_indices_are_type_errors():
    with pytest.raises(TypeError, match="order of the arguments"):
        losses.sigmoid_binary_cross_entropy(INDICES, FLAT)
    with pytest.raises(TypeError, match="use softmax_cross_entropy"):
        with_indices(X, X)


def test_options_may_be_traced():
    def total(number):
        return (
            losses.huber_loss(X, delta=number).sum()
            + losses.sigmoid_focal_loss(X, X, alpha=number, gamma=number).sum()
            + losses.smooth_labels(X, number).sum()
            + losses.ntxent(X, INDICES // 2, number)
            + losses.triplet_margin_loss(X, 2 * X, X, -1, number, number, number).sum()
            + losses.dice_loss(X, X, smooth=number, alpha=number).sum()
        )

    both = jax.jit(jax.value_and_grad(total))
    secant = (both(0.501)[0] - both(0.499)[0]) / 0.002
    assert both(0.5)[1] == pytest.approx(float(secant), rel=1e-2)
