"""Every factory on NNX variables that have sharding names, with and without nnx.Optimizer."""

import jax
import pytest
from flax import nnx

from graftax.testing._subject import gradients
from support.catalog import cases
from support.devices import make_mesh

# nnx.Optimizer gives plain gradients and parameters.
CASES = [case for case in cases() if case.feed is gradients and "ookahead" not in str(case)]


@pytest.mark.sample("adamw", "adafactor-all", "sm3", "partition", "MultiSteps")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_state_keeps_its_structure(case):
    tx = case.subject().tx

    def steps():
        kernel, bias = (
            nnx.with_partitioning(nnx.initializers.ones, names)
            for names in [(None, "model"), ("model",)]
        )
        net = nnx.Linear(6, 4, kernel_init=kernel, bias_init=bias, rngs=nnx.Rngs(0))
        params = nnx.state(net)
        first = tx.init(params)
        updates, second = tx.update(params, first, params)
        optimizer = nnx.Optimizer(net, tx, wrt=nnx.Param)
        before = jax.tree.structure(optimizer.opt_state)
        optimizer.update(net, params)
        want = [before, *map(jax.tree.structure, (first, params))]
        assert list(map(jax.tree.structure, (optimizer.opt_state, second, updates))) == want

    with jax.set_mesh(make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))):
        jax.eval_shape(steps)
