"""Composable gradient transformations for JAX, with state that can be read and carried over."""

from graftax._core.errors import PrecisionWarning

__all__ = ["PrecisionWarning"]
