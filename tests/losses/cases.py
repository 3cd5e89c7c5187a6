"""One call of each loss for each way of using it, and inputs to make it with."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import graftax as gx

SHAPE = (2, 3, 4)
WHERE = np.ones(SHAPE, bool)
WHERE[0, 0, 1] = WHERE[0, 2, 3] = WHERE[1, 1, 2] = False
EXAMPLES = np.array([[True, False, True], [True, True, False]])
INDICES = np.array([[0, 3, 1], [2, 1, 1]])
SIGNS = np.where(np.arange(24).reshape(SHAPE) % 3, 1, -1)
WEIGHTS = np.array([0.5, 1.0, 2.0, 3.0], np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """`call(loss, x, y)` for any real `x`, and `y` in (0, 1), both of shape `SHAPE`."""

    name: str
    variant: str
    call: Callable

    def __str__(self):
        return f"{self.name}-{self.variant}"

    def function(self, library):
        return functools.partial(self.call, getattr(library.losses, self.name))

    @functools.cached_property
    def ours(self):
        return _with_gradients(self.function(gx))

    @functools.cached_property
    def theirs(self):
        return _with_gradients(self.function(optax))


def _with_gradients(function):
    def run(x, y):
        value, pull_back = jax.vjp(function, x, y)
        cotangent = np.linspace(1, 2, value.size).reshape(value.shape).astype(value.dtype)
        return value, *pull_back(cotangent)

    return jax.jit(run)


def _plain(name, variant="default", **options):
    return Case(name, variant, lambda f, x, y: f(x, y, **options))


def _labelled(name, labels, variant="default", **options):
    return Case(name, variant, lambda f, x, y: f(x, labels, **options))


def _ctc(f, x, y):
    frames, lengths = np.array([[0, 0, 0], [0, 0, 1.0]]), np.array([[0, 0], [0, 1.0]])
    return f(x, frames, np.array([[2, 2], [1, 0]]), lengths, blank_id=3, log_epsilon=-1e6)


_INTEGER = "softmax_cross_entropy_with_integer_labels"
_OVER_AN_AXIS = [
    "softmax_cross_entropy",
    "poly_loss_cross_entropy",
    "kl_divergence",
    "kl_divergence_with_log_targets",
    "cosine_similarity",
]
CASES = [
    *map(_plain, _OVER_AN_AXIS),
    *(_plain(name, "masked", axis=1, where=WHERE) for name in _OVER_AN_AXIS),
    _plain("softmax_cross_entropy", "axes", axis=(0, 2)),
    _plain("softmax_cross_entropy", "examples", where=EXAMPLES),
    _plain("poly_loss_cross_entropy", "whole", axis=None, epsilon=-0.5),
    _plain("safe_softmax_cross_entropy"),
    _plain("cosine_distance", epsilon=3.3, axis=(1, 2), where=WHERE[0]),
    Case("cosine_similarity", "pairs", lambda f, x, y: f(x[0, :, None], y[0])),
    Case("generalized_kl_divergence", "default", lambda f, x, y: f(-abs(x), y)),
    Case("generalized_kl_divergence", "masked", lambda f, x, y: f(-abs(x), y, 0, WHERE)),
    Case("smooth_labels", "default", lambda f, x, y: f(y, 0.1)),
    Case("smooth_labels", "masked", lambda f, x, y: f(y, 0.3, axis=(0, 2), where=WHERE)),
    _labelled(_INTEGER, INDICES),
    _labelled(_INTEGER, INDICES, "masked", where=WHERE),
    _labelled(_INTEGER, np.where(EXAMPLES, INDICES, -1), "examples", where=EXAMPLES),
    _labelled(_INTEGER, np.array([7, 0, 2]), "axes", axis=(2, 0), where=WHERE),
    _plain("sigmoid_binary_cross_entropy"),
    _plain("sigmoid_focal_loss"),
    _labelled("sigmoid_focal_loss", SIGNS > 0, "hard", alpha=0.25, gamma=0.5),
    _plain("squared_error"),
    _plain("l2_loss"),
    _plain("huber_loss", delta=1.7),
    Case("huber_loss", "no targets", lambda f, x, y: f(x)),
    _plain("log_cosh"),
    _labelled("hinge_loss", SIGNS),
    _labelled("perceptron_loss", SIGNS),
    _labelled("sparsemax_loss", SIGNS > 0),
    _labelled("multiclass_hinge_loss", INDICES),
    _labelled("multiclass_perceptron_loss", INDICES),
    Case("multiclass_sparsemax_loss", "default", lambda f, x, y: f(x[0], INDICES[0])),
    Case("make_fenchel_young_loss", "softmax", lambda f, x, y: f(jax.nn.logsumexp)(x, y)),
    Case("ntxent", "default", lambda f, x, y: f(x.reshape(6, 4), INDICES.ravel(), 0.5)),
    Case("triplet_margin_loss", "default", lambda f, x, y: f(x, y, y[0] - 1)),
    Case("triplet_margin_loss", "options", lambda f, x, y: f(x, y, -y, 1, 4.0, 0.3, 0.01)),
    _plain("ranking_softmax_loss"),
    _plain("ranking_softmax_loss", "masked", where=WHERE & EXAMPLES[..., None], weights=WEIGHTS),
    _plain("ranking_softmax_loss", "sum", reduce_fn=jnp.sum),
    _plain("ranking_softmax_loss", "unreduced", reduce_fn=None),
    _plain("dice_loss"),
    _plain("dice_loss", "weighted", class_weights=WEIGHTS, ignore_background=True, reduction="sum"),
    Case("dice_loss", "one class", lambda f, x, y: f(x[..., None], y, ignore_background=True)),
    _plain("dice_loss", "tversky", alpha=0.3, beta=0.6, smooth=0.1, axis=(0, 1), reduction="none"),
    _plain("binary_dice_loss", smooth=0.5),
    _plain("multiclass_generalized_dice_loss", ignore_background=True),
    _labelled("multiclass_generalized_dice_loss", (SIGNS > 0).astype(int), "hard"),
    Case("ctc_loss", "default", _ctc),
]


def inputs(seed, dtype=np.float32):
    random = np.random.default_rng(seed)
    x, y = 2 * random.normal(size=SHAPE), random.uniform(0.05, 0.95, SHAPE)
    return x.astype(dtype), y.astype(dtype)
