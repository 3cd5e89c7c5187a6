"""`get` and `set` on optimizer states."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import graftax as gx
from graftax import slots, tree
from tree.strategies import Record

PARAMS = {"count": jnp.ones(2), "learning_rate": jnp.ones(2), "w": jnp.ones(3)}
libraries = pytest.mark.parametrize("library", [gx, optax], ids=["graftax", "optax"])


def scheduled(library):
    rate = library.linear_schedule(0.5, 0.0, 10)
    adamw = library.inject_hyperparams(library.adamw)(rate)
    return library.chain(library.clip_by_global_norm(1.0), adamw).init(PARAMS)


@libraries
def test_a_hyperparameter_hides_its_schedule_and_a_parameter_of_its_name(library):
    state = scheduled(library)
    assert tree.get(state, "learning_rate") == 0.5
    assert len(tree.get_all_with_path(state, "learning_rate")) == 4


@libraries
def test_setting_count_reaches_every_counter_and_no_moment(library):
    state = tree.set(scheduled(library), count=9)[1]
    adam = state.inner_state[0]
    assert state.count == adam.count == state.hyperparams_states["learning_rate"].count == 9
    assert adam.mu["count"].tolist() == adam.nu["count"].tolist() == [0, 0]


@libraries
def test_setting_a_scheduled_value_is_refused_unless_filtering_picks_it(library):
    state = scheduled(library)
    with pytest.raises(ValueError, match=r"1/hyperparams/learning_rate.*schedule would overwrite"):
        tree.set(state, learning_rate=0.25)
    state = tree.set(state, lambda path, value: isinstance(value, jax.Array), learning_rate=0.25)
    assert state[1].hyperparams["learning_rate"] == 0.25
    assert state[1].inner_state[0].mu["learning_rate"].tolist() == [0, 0]


@libraries
def test_setting_the_rate_compiles_nothing_again(library):
    tx, traces = library.inject_hyperparams(library.sgd)(1.0), []

    @jax.jit
    def step(state):
        traces.append(None)
        return tx.update(jnp.ones(()), state)

    _, state = step(tx.init(jnp.zeros(())))
    update, _ = step(tree.set(state, learning_rate=0.5))
    assert (update, len(traces)) == (-0.5, 1)


def test_hiding_comes_after_filtering():
    def in_mu(path, value):
        return tree.NamedTupleKey("ScaleByAdamState", "mu") in path

    state = gx.adam(0.1).init(PARAMS)
    assert tree.get(state, "count") is state[0].count
    assert tree.get(state, "count", filtering=in_mu) is state[0].mu["count"]


def test_slots_are_reached_when_no_field_has_the_name():
    state = tree.set(gx.adam(0.1).init(PARAMS), w=2)
    assert state[0].mu["w"].tolist() == state[0].nu["w"].tolist() == [2, 2, 2]


def test_two_counters_are_named_without_printing_the_state():
    with pytest.raises(KeyError, match=r"'1/count', '1/inner_state/0/count'. Pick") as error:
        tree.get(scheduled(gx), "count")
    assert "Array" not in str(error.value)


class Undeclared(NamedTuple):
    count: Any
    rest: Any


def test_an_undeclared_field_hides_only_the_entries_beneath_it():
    state = Undeclared(1, [{"count": 2}, Undeclared(3, None)]), {"count": 4}
    expected = Undeclared(0, [{"count": 2}, Undeclared(0, None)]), {"count": 0}
    assert tree.set(state, count=0) == expected
    assert tree.get(Undeclared(1, {"count": 2}), "count") == 1


def test_a_declared_dataclass_hides_its_slots():
    @slots.declare(a=slots.Count(), ab=slots.Slot(), note=slots.Global())
    @jax.tree_util.register_dataclass
    class State(Record):
        pass

    assert tree.get(State(ab=Record(ab=1, a=2), a=3), "a") == 3


def test_a_dataclass_field_is_found():
    assert tree.get([Record(ab=1, a=2)], "ab") == 1


def test_a_state_is_found_and_set_by_its_class_name():
    state = gx.adam(0.1).init(PARAMS)
    assert tree.get(state, "ScaleByAdamState") is state[0]
    assert tree.set(state, ScaleByAdamState=None)[0] is None


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(KeyError, match="Did you mean 'weight_decay'"):
        tree.set(scheduled(gx), weight_deacy=0.1)
    with pytest.raises(KeyError, match="inject_hyperparams"):
        tree.set(gx.sgd(0.1).init(PARAMS), learning_rate=0.1)
    with pytest.raises(KeyError, match=r"filtering accepts. It refused 'a'"):
        tree.set({"a": 1}, lambda path, value: False, a=2)
    with pytest.raises(TypeError, match="by keyword"):
        tree.set({"a": 1}, {"a": 2}, a=2)


def test_set_shares_what_it_did_not_change():
    state = scheduled(gx)
    assert tree.set(state, b1=0.5)[1].inner_state is state[1].inner_state
    assert tree.set(state) is state


def test_one_array_set_in_several_places_can_be_donated():
    state = tree.set({"a": {"n": jnp.int32(0)}, "b": {"n": jnp.int32(0)}}, n=jnp.int32(5))
    step = jax.jit(lambda s: jax.tree.map(lambda n: n + 1, s), donate_argnums=0)
    assert jax.tree.leaves(step(state)) == [6, 6]


def test_an_nnx_optimizer_keeps_its_variables():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.inject_hyperparams(optax.adam)(0.5), wrt=nnx.Param)
    old = optimizer.opt_state
    new = tree.set(old, learning_rate=0.25, kernel=1)
    assert jax.tree.structure(new) == jax.tree.structure(old)
    assert tree.get(new, "learning_rate") == 0.25
    assert tree.get(old, "learning_rate") == 0.5
    assert tree.at(new, "inner_state/0/mu/kernel").tolist() == [[1, 1], [1, 1]]
