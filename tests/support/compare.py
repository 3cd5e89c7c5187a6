"""Assertions on trees of arrays."""

import jax
import jax.numpy as jnp
import numpy as np


def named_leaves(tree):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def as_numpy(leaf):
    leaf = jnp.asarray(leaf)
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return np.asarray(leaf).astype(np.complex128 if jnp.iscomplexobj(leaf) else np.float64)


def assert_close(got, want, rtol=1e-4, atol=0.0):
    """Same paths and shapes, and each leaf within `rtol` of its largest finite element."""
    got, want = named_leaves(got), named_leaves(want)
    assert list(got) == list(want)
    for path in want:
        a, b = as_numpy(got[path]), as_numpy(want[path])
        assert a.shape == b.shape, path
        assert not np.isnan(b).any(), f"the reference is NaN at {path}"
        size = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=rtol * size + atol, err_msg=path)


def assert_equal(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert layout(got) == layout(want)
    assert_close(got, want, rtol=0)


def layout(tree):
    """Class names, field names, nesting, shapes and dtypes: what a checkpoint depends on."""
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree).__name__, [(name, layout(x)) for name, x in tree._asdict().items()]
    if isinstance(tree, tuple | list):
        return type(tree).__name__, [layout(x) for x in tree]
    if isinstance(tree, dict):
        return type(tree).__name__, {key: layout(x) for key, x in tree.items()}
    types = {path: jax.typeof(leaf) for path, leaf in named_leaves(tree).items()}
    return {path: (t.shape, str(t.dtype)) for path, t in types.items()}
