"""Check that the installed graftax is whole and works. `.ci/packaging` runs this."""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import graftax as gx

package = Path(gx.__file__).resolve().parent
assert package.is_relative_to(Path(sys.prefix).resolve()), f"graftax came from {package}"
for name in ("py.typed", "_native.pyi", "opt_list/CREDIT.md"):
    assert (package / name).is_file(), f"{name} was not installed"

params = {"w": jnp.ones(2)}
tx = gx.adam(0.1)
updates, state = tx.update({"w": jnp.array([3.0, -3.0])}, tx.init(params), params)
np.testing.assert_allclose(gx.apply_updates(params, updates)["w"], [0.9, 1.1], rtol=1e-4)
assert gx.tree_utils.tree_get(state, "count") == 1
assert gx.opt_list.config(999).idx == 999
print("  works")
