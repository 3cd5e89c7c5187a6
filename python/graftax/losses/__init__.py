"""Loss functions. Most return one value for each example, and leave the mean to the caller.

16-bit inputs are computed in float32. Entries that a `where` mask drops may hold anything, NaN
included, and get a gradient of 0. Arguments broadcast, except where the result would be a wrong
loss: shapes `(n, 1)` and `(n,)` are an error.
"""

from graftax.losses._ctc import ctc_loss, ctc_loss_with_forward_probs
from graftax.losses._dice import binary_dice_loss, dice_loss, multiclass_generalized_dice_loss
from graftax.losses._divergence import (
    convex_kl_divergence,
    generalized_kl_divergence,
    kl_divergence,
    kl_divergence_with_log_targets,
)
from graftax.losses._embedding import (
    cosine_distance,
    cosine_similarity,
    ntxent,
    triplet_margin_loss,
)
from graftax.losses._fenchel_young import make_fenchel_young_loss
from graftax.losses._margin import (
    hinge_loss,
    multiclass_hinge_loss,
    multiclass_perceptron_loss,
    multiclass_sparsemax_loss,
    perceptron_loss,
    sparsemax_loss,
)
from graftax.losses._ranking import ranking_softmax_loss
from graftax.losses._regression import huber_loss, l2_loss, log_cosh, squared_error
from graftax.losses._sigmoid import sigmoid_binary_cross_entropy, sigmoid_focal_loss
from graftax.losses._softmax import (
    poly_loss_cross_entropy,
    safe_softmax_cross_entropy,
    smooth_labels,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)

__all__ = [
    "binary_dice_loss",
    "convex_kl_divergence",
    "cosine_distance",
    "cosine_similarity",
    "ctc_loss",
    "ctc_loss_with_forward_probs",
    "dice_loss",
    "generalized_kl_divergence",
    "hinge_loss",
    "huber_loss",
    "kl_divergence",
    "kl_divergence_with_log_targets",
    "l2_loss",
    "log_cosh",
    "make_fenchel_young_loss",
    "multiclass_generalized_dice_loss",
    "multiclass_hinge_loss",
    "multiclass_perceptron_loss",
    "multiclass_sparsemax_loss",
    "ntxent",
    "perceptron_loss",
    "poly_loss_cross_entropy",
    "ranking_softmax_loss",
    "safe_softmax_cross_entropy",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "smooth_labels",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "sparsemax_loss",
    "squared_error",
    "triplet_margin_loss",
]
