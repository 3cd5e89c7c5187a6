import jax
import optax
import pytest

from checkpoint.runs import save, trained, weights


@pytest.fixture(scope="session")
def adam_run():
    """An optimizer, and what its run saves."""
    tx = optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0.0, 10))
    params, state = trained(tx, weights())
    return tx, {"params": params, "opt_state": state, "step": 2, "key": jax.random.key(7)}


@pytest.fixture(scope="session")
def source(adam_run, tmp_path_factory):
    """Its checkpoint, which no test changes."""
    return save(tmp_path_factory.mktemp("runs") / "modèle 1", adam_run[1])
