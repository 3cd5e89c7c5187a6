"""The functions of `graftax.tree` under optax's `tree_*` spellings."""

from graftax.tree import NamedTupleKey
from graftax.tree import get as tree_get
from graftax.tree import get_all_with_path as tree_get_all_with_path
from graftax.tree import set as tree_set

__all__ = ["NamedTupleKey", "tree_get", "tree_get_all_with_path", "tree_set"]
