"""Euclidean projections: each gives the point of a set that is nearest to its argument.

A tree counts as one vector made of all its leaves. Project the parameters after each update to keep
them in the set, and use `jax.vmap` to project rows one by one. Sums run in float32 or wider.
"""

from graftax.projections._box import (
    projection_box,
    projection_hypercube,
    projection_linf_ball,
    projection_non_negative,
)
from graftax.projections._l2 import projection_l2_ball, projection_l2_sphere
from graftax.projections._linear import (
    projection_halfspace,
    projection_hyperplane,
    projection_vector,
)
from graftax.projections._simplex import (
    projection_l1_ball,
    projection_l1_sphere,
    projection_simplex,
)

__all__ = [
    "projection_box",
    "projection_halfspace",
    "projection_hypercube",
    "projection_hyperplane",
    "projection_l1_ball",
    "projection_l1_sphere",
    "projection_l2_ball",
    "projection_l2_sphere",
    "projection_linf_ball",
    "projection_non_negative",
    "projection_simplex",
    "projection_vector",
]
