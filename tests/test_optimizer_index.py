"""docs/optimizers.md lists every optimizer, with its true state size."""

import inspect
import pathlib
import re

import jax

import graftax as gx
from support.catalog import lookup
from support.oracle import documented_oracles

PAGE = pathlib.Path(__file__).parents[1] / "docs/optimizers.md"
REQUIRED = {
    "learning_rate": 0.1,
    "l2_norm_clip": 1.0,
    "noise_multiplier": 1.0,
    "base_optimizer": gx.sgd(0.1),
    "key": 0,
}


def state_per_parameter(factory):
    matrix = jax.ShapeDtypeStruct((1024, 1024), "float32")
    parameters = inspect.signature(factory).parameters.values()
    tx = factory(
        **{p.name: REQUIRED[p.name] for p in parameters if p.default is p.empty or p.name == "key"}
    )
    state = jax.eval_shape(tx.init, {"w": matrix})
    return f"{round(sum(x.size for x in jax.tree.leaves(state)) / matrix.size, 3):g}"


def test_the_index_is_complete_and_its_sizes_are_true():
    names = [*gx.__all__, *(f"contrib.{name}" for name in gx.contrib.__all__)]
    want = {
        name: state_per_parameter(factory)
        for name in names
        if inspect.isfunction(factory := lookup(gx, name))
        and "scale_by" not in name
        and {"learning_rate", "max_learning_rate"} & set(inspect.signature(factory).parameters)
    }
    assert (
        dict(re.findall(r"^\| `([\w.]+)` \| ([\d.]+) \|", PAGE.read_text(), re.MULTILINE)) == want
    )
    assert want.keys() - documented_oracles().keys() == set(), "give each of these an oracle"
