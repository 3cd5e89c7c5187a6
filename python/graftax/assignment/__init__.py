"""The linear assignment problem: pair rows with columns at the least total cost."""

from graftax.assignment._hungarian import base_hungarian_algorithm, hungarian_algorithm

__all__ = ["base_hungarian_algorithm", "hungarian_algorithm"]
