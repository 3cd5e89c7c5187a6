from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import graftax as gx

PARAMS = {"bias": np.ones(3, np.float32), "layer": {"kernel": np.ones((2, 3), np.float32)}}
NAMES = {"bias": "bias", "layer": {"kernel": "kernel"}}
LABELS = {"bias": "a", "layer": "b"}


class Own(NamedTuple):
    steps: Any
    peak: Any


def own(params):
    return Own(jnp.zeros((), jnp.int32), jax.tree.map(jnp.zeros_like, params))


def own_reading_a_dtype(params):
    return own(params)._replace(steps=jnp.zeros((), jax.tree.leaves(params)[0].dtype))


def as_tx(init):
    return gx.GradientTransformation(init, lambda updates, state, params=None: (updates, state))


def named(tx, *rest, params=PARAMS):
    """The paths of the state's leaves that belong to parameters, with the entries they got."""
    state = jax.eval_shape(tx.init, params)
    mapped = gx.tree.map_params(
        tx, lambda _, name="?": name, state, *rest, transform_non_params=lambda _: ""
    )
    assert jax.tree.structure(mapped) == jax.tree.structure(state)
    return {path: name for path, name in gx.tree.select(mapped, "**").items() if name}


def assert_each_got_its_own_entry(tx, fields):
    found = named(tx, NAMES)
    assert all(name in path.split("/") for path, name in found.items())
    assert set(found.values()) == {"bias", "kernel"}
    assert named(tx).keys() == found.keys()
    everything = gx.tree.paths(jax.eval_shape(tx.init, PARAMS))
    assert set(found) == {path for path in everything if set(fields) & set(path.split("/"))}


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.adamw(m.linear_schedule(1, 0, 5)),
        lambda m: m.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9),
        lambda m: m.inject_hyperparams(m.sgd)(m.constant_schedule(1.0), momentum=0.9),
        lambda m: m.chain(m.masked(m.rmsprop(0.1), {"bias": False, "layer": True}), as_tx(own)),
    ],
)
@pytest.mark.parametrize("maker", [gx, optax])
def test_the_same_leaves_are_mapped_as_in_optax(make, maker):
    def mapped(map_params, tx):
        state = jax.eval_shape(tx.init, PARAMS)
        result = map_params(tx, lambda x: str(x.shape), state, transform_non_params=lambda _: "-")
        return gx.tree.select(result, "**")

    assert mapped(gx.tree.map_params, make(maker)) == mapped(optax.tree.map_params, make(optax))


IRREGULAR = {
    "lbfgs": (
        lambda m: m.lbfgs(),
        ["params", "updates", "diff_params_memory", "diff_updates_memory", "grad"],
    ),
    "sm3": (lambda m: m.sm3(0.1), ["mu", "nu"]),
    "muon": (lambda m: m.contrib.muon(0.1), ["mu", "nu"]),
    "partition": (
        lambda m: m.partition({"a": m.adam(0.1), "b": m.sgd(0.1, 0.9)}, LABELS),
        ["mu", "nu", "trace"],
    ),
}


@pytest.mark.parametrize("name", IRREGULAR)
@pytest.mark.parametrize("maker", [gx, optax], ids=["graftax", "optax"])
def test_irregular_states_are_mapped(name, maker):
    make, fields = IRREGULAR[name]
    assert_each_got_its_own_entry(make(maker), fields)


def test_birth_vectors_share_their_parameter_s_entry():
    assert_each_got_its_own_entry(gx.adam(0.1, track_age=True), ["mu", "nu", "born"])


@pytest.mark.parametrize("init", [own, own_reading_a_dtype])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        lambda tx: gx.chain(gx.trace(0.9), tx),
        lambda tx: gx.partition({"a": tx, "b": tx}, LABELS),
        lambda tx: gx.chain(tx, gx.masked(tx, lambda params: gx.tree.mask(params, "layer"))),
    ],
)
def test_a_state_that_declares_nothing_is_mapped(init, wrap):
    assert_each_got_its_own_entry(wrap(as_tx(init)), ["peak", "trace"])


def test_one_array_can_be_all_the_parameters():
    tx = as_tx(lambda params: Own(jnp.zeros(()), jnp.zeros(params.shape)))
    assert named(tx, "w", params=np.ones(3)) == {"peak": "w"}


def test_a_whole_state_for_each_parameter_belongs_to_it():
    tx = as_tx(lambda params: jax.tree.map(gx.trace(0.9).init, params))
    assert named(tx, NAMES) == {"bias/trace": "bias", "layer/kernel/trace": "kernel"}


def test_a_parameter_called_count_is_a_parameter():
    found = named(gx.scale_by_adam(), {"count": "c"}, params={"count": np.ones(())})
    assert found == {"mu/count": "c", "nu/count": "c"}


def test_entries_reach_the_function_whole():
    tx, specs = gx.adam(0.1, track_age=True), {"bias": None, "layer": {"kernel": ("x", P("y"))}}
    state = gx.tree.map_params(tx.init, lambda _, spec: repr(spec), tx.init(PARAMS), specs)[0]
    assert state.count == 0
    assert state.mu == {"bias": "None", "layer": {"kernel": repr(("x", P("y")))}}
    assert state.born["layer"]["kernel"] == (state.mu["layer"]["kernel"],) * 2


def test_is_leaf_can_ask_for_the_holes():
    tx = gx.masked(gx.trace(0.9), {"bias": False, "layer": True})
    state = gx.tree.map_params(
        tx,
        lambda _, name: name,
        tx.init(PARAMS),
        NAMES,
        is_leaf=lambda node: isinstance(node, gx.MaskedNode),
    )
    assert state.inner_state.trace == NAMES


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"bias": 1, "layer": {"weight": 1}}, "'trace/layer'.*'kernel'.*'weight'"),
        ({"bias": 1, "layer": 1}, "'trace/layer', only the state has 'kernel'"),
        ({**NAMES, "head": 1}, "only the extra tree has 'head'"),
    ],
)
def test_an_extra_tree_that_disagrees_raises_with_the_path(extra, message):
    with pytest.raises(ValueError, match=message):
        named(gx.trace(0.9), extra)


def test_a_state_that_nothing_explains_is_refused():
    with pytest.raises(ValueError, match=r"'steps', 'peak/bias'.*declare"):
        gx.tree.map_params(gx.sgd(0.1), jnp.negative, own(PARAMS))


def test_something_without_an_init_is_refused():
    with pytest.raises(TypeError, match="must be a transformation"):
        gx.tree.map_params(None, jnp.negative, own(PARAMS))
