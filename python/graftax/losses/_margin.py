"""Losses that reach 0 once the right class leads by a margin: hinge, perceptron, sparsemax."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from graftax.losses._logs import weigh
from graftax.losses._operands import joint_shape, of_classes, refuse_padding, same_shape, widened
from graftax.projections._simplex import onto_simplex


def hinge_loss(predictor_outputs: ArrayLike, targets: ArrayLike) -> Array:
    """`max(0, 1 - predictor_outputs * targets)`, for targets of -1 and 1.

    Reference:
        Cortes and Vapnik, 1995, "Support-vector networks".

    Examples:
        >>> gx.losses.hinge_loss(jnp.array([0.5, 0.5]), jnp.array([1, -1]))
        Array([0.5, 1.5], dtype=float32)
    """
    joint_shape("hinge_loss", predictor_outputs=predictor_outputs, targets=targets)
    return jnp.maximum(0, 1 - jnp.multiply(predictor_outputs, targets))


def perceptron_loss(predictor_outputs: ArrayLike, targets: ArrayLike) -> Array:
    """`max(0, -predictor_outputs * targets)`, for targets of -1 and 1 in the same shape.

    Reference:
        Rosenblatt, 1958, "The perceptron".

    Examples:
        >>> gx.losses.perceptron_loss(jnp.array([0.5, 0.5]), jnp.array([1, -1]))
        Array([0. , 0.5], dtype=float32)
    """
    same_shape("perceptron_loss", predictor_outputs=predictor_outputs, targets=targets)
    return jnp.maximum(0, -jnp.multiply(predictor_outputs, targets))


def sparsemax_loss(logits: ArrayLike, labels: ArrayLike) -> Array:
    """The sparsemax loss for two classes. A label above 0 is the positive one.

    With `m` the logit of the right class, it is 0 for `m >= 1`, `-m` for `m <= -1`, and
    `(1 - m)^2 / 4` between.

    Reference:
        Martins and Astudillo, 2016, "From softmax to sparsemax".

    Examples:
        >>> gx.losses.sparsemax_loss(jnp.array([2.0, 0.0, 2.0]), jnp.array([1, 1, 0]))
        Array([0.  , 0.25, 2.  ], dtype=float32)
    """
    joint_shape("sparsemax_loss", logits=logits, labels=labels)
    dtype, (x,) = widened(logits)
    lag = jnp.where(jnp.asarray(labels).astype(x.dtype) > 0, -x, x)
    return jnp.where(lag >= 1, lag, (jnp.clip(lag, -1, 1) + 1) ** 2 / 4).astype(dtype)


def _per_example(loss: str, scores: ArrayLike, labels: ArrayLike) -> tuple[Array, Array]:
    """Scores in the default float or wider, and labels with a class axis; of one batch shape."""
    _, (x, _) = widened(scores, jnp.zeros((), float))
    fix = "give those examples the label 0, and multiply their losses by labels >= 0"
    refuse_padding(loss, labels, fix)
    labels = jnp.asarray(labels)
    try:
        batch = np.broadcast_shapes(x.shape[:-1], labels.shape)
    except ValueError:
        batch = None
    # These two may broadcast, but they are one-hot labels and a column of indices.
    mistaken = labels.shape in (x.shape, (*x.shape[:-1], 1))
    if batch is None or mistaken:
        raise ValueError(
            f"{loss}: labels has shape {labels.shape} and scores has shape {x.shape}. "
            f"Give one class index for each example, in the shape {x.shape[:-1]}."
        )
    return jnp.broadcast_to(x, (*batch, x.shape[-1])), jnp.broadcast_to(labels, batch)[..., None]


def _worst_violation(loss: str, scores: ArrayLike, labels: ArrayLike, margin: float) -> Array:
    x, labels = _per_example(loss, scores, labels)
    right = jnp.equal(*jnp.broadcast_arrays(labels.astype(int), jnp.arange(x.shape[-1])))
    worst = jnp.max(jnp.where(right, x, x + margin), -1) - jnp.sum(jnp.where(right, x, 0), -1)
    return of_classes(worst, labels[..., 0], x.shape[-1])


def multiclass_hinge_loss(scores: ArrayLike, labels: ArrayLike) -> Array:
    """`max_j(scores[j] + (j != label)) - scores[label]`, in float32 or wider.

    The classes are on the last axis of `scores`, and `labels` holds their indices.

    Reference:
        Crammer and Singer, 2001, "On the algorithmic implementation of multiclass kernel-based
        vector machines".

    Examples:
        >>> float(gx.losses.multiclass_hinge_loss(jnp.array([2.0, 1.5, 0.0]), 0))
        0.5
    """
    return _worst_violation("multiclass_hinge_loss", scores, labels, 1.0)


def multiclass_perceptron_loss(scores: ArrayLike, labels: ArrayLike) -> Array:
    """`max(scores) - scores[label]`, in float32 or wider.

    The classes are on the last axis of `scores`, and `labels` holds their indices.

    Reference:
        Collins, 2002, "Discriminative training methods for hidden Markov models".

    Examples:
        >>> float(gx.losses.multiclass_perceptron_loss(jnp.array([2.0, 1.5, 0.0]), 2))
        2.0
    """
    return _worst_violation("multiclass_perceptron_loss", scores, labels, 0.0)


def multiclass_sparsemax_loss(scores: ArrayLike, labels: ArrayLike) -> Array:
    """`<p, scores> - scores[label] + (1 - <p, p>) / 2`, in float32 or wider.

    `p` is the projection of the scores onto the simplex, and the gradient is `p - one_hot(label)`.
    The classes are on the last axis of `scores`, and `labels` holds their indices.

    Reference:
        Martins and Astudillo, 2016, "From softmax to sparsemax".

    Examples:
        >>> gx.losses.multiclass_sparsemax_loss(jnp.array([[2.0, 0.0], [0.0, 0.0]]), jnp.arange(2))
        Array([0.  , 0.25], dtype=float32)
    """
    labels = jnp.asarray(labels)
    if labels.shape == (*np.shape(scores)[:-1], 1):
        labels = labels[..., 0]
    x, labels = _per_example("multiclass_sparsemax_loss", scores, labels)
    p = onto_simplex(x, 1.0)
    lead = x - jnp.take_along_axis(x, labels, -1, mode="clip")
    result = jnp.sum(weigh(p, lead), -1) + (1 - jnp.sum(p * p, -1)) / 2
    return of_classes(result, labels[..., 0], x.shape[-1])
