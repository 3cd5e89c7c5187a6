"""Check transformations, yours as well as graftax's, against the contract in docs/contract.md."""

from graftax.testing._check import ContractError, check_transformation
from graftax.testing._strategies import Change, edits, functions, optimizers, param_trees

__all__ = [
    "Change",
    "ContractError",
    "check_transformation",
    "edits",
    "functions",
    "optimizers",
    "param_trees",
]
