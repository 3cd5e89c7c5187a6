"""Read and edit any pytree by name, path or pattern, and do arithmetic on whole trees.

A *name* is one field or dict key, found at any depth: `get(state, "learning_rate")`. A *path* is
the keys from the root, joined by `/` or as a tuple: `at(state, "0/mu/head/kernel")`. A *pattern* is
a path with `*`, `**` and `{a,b}`, or a compiled regular expression: `select(state, "**/bias")`.

Nothing here changes its input. An edit rebuilds only the containers above what it changed.
"""

from graftax.tree._arithmetic import add, add_scale, clip, conj, div, mul, real, scale, sub, where
from graftax.tree._dtypes import cast, cast_like, dtype
from graftax.tree._edits import insert, move, remove
from graftax.tree._errors import PathError
from graftax.tree._filled import batch_shape, full_like, ones_like, zeros_like
from graftax.tree._index import PathIndex
from graftax.tree._lookup import NamedTupleKey, get, get_all_with_path, set
from graftax.tree._map_params import map_params
from graftax.tree._masks import labels, mask
from graftax.tree._moments import (
    bias_correction,
    update_infinity_moment,
    update_moment,
    update_moment_per_elem_norm,
)
from graftax.tree._paths import at, map_at, paths, replace, select
from graftax.tree._random import random_like, split_key_like, unwrap_random_key_data
from graftax.tree._reductions import allclose, max, min, norm, size, sum, vdot

__all__ = [
    "NamedTupleKey",
    "PathError",
    "PathIndex",
    "add",
    "add_scale",
    "allclose",
    "at",
    "batch_shape",
    "bias_correction",
    "cast",
    "cast_like",
    "clip",
    "conj",
    "div",
    "dtype",
    "full_like",
    "get",
    "get_all_with_path",
    "insert",
    "labels",
    "map_at",
    "map_params",
    "mask",
    "max",
    "min",
    "move",
    "mul",
    "norm",
    "ones_like",
    "paths",
    "random_like",
    "real",
    "remove",
    "replace",
    "scale",
    "select",
    "set",
    "size",
    "split_key_like",
    "sub",
    "sum",
    "unwrap_random_key_data",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "vdot",
    "where",
    "zeros_like",
]
