"""Surgery points a PyTorch optimizer's dict to `from_torch`."""

import jax.numpy as jnp
import pytest

import graftax as gx

SAVED = {"state": {0: {"momentum_buffer": jnp.ones(2)}}, "param_groups": [{"params": [0]}]}


@pytest.mark.parametrize("state", [SAVED, [SAVED], {"optimizer_states": [SAVED]}])
def test_the_error_names_from_torch(state):
    tx, params = gx.sgd(0.1, momentum=0.9), {"w": jnp.ones(2)}
    with pytest.raises(gx.surgery.SurgeryError, match="from_torch"):
        gx.migrate(tx, state, params, params, strict=False)
    with pytest.raises(gx.surgery.SurgeryError, match="from_torch"):
        gx.graft(tx, state, params)
