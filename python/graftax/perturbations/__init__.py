"""Make a function differentiable by averaging it over random perturbations of its input."""

from graftax.perturbations._noise import Gumbel, Normal
from graftax.perturbations._perturbed import make_perturbed_fun

__all__ = ["Gumbel", "Normal", "make_perturbed_fun"]
