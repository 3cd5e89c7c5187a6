"""Equal optimizers share a compilation, so only those that always act alike may be equal."""

import collections
import copy
import enum
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import graftax as gx
from graftax._core.factory.recipe import recipe, same_recipe

ONES = {"a": np.float32(1), "b": np.float32(1)}
SWEEP = {"peak": 0.0}


class Group(enum.Enum):
    FAST = 1
    SLOW = 2


def rate(count):
    return SWEEP["peak"]


def step(tx):
    updates = jax.jit(tx.update)(ONES, tx.init(ONES), ONES)[0]
    return pytest.approx([float(updates["a"]), float(updates["b"])])


class Link(collections.namedtuple("Link", [])):
    def init(self, params):
        return ()

    def update(self, updates, state, params=None):
        return jax.tree.map(lambda g: -rate(0) * g, updates), state


@recipe
def reads_a_global():
    return gx.sgd(rate(0))


SHARED = gx.sgd(rate)
READERS = {
    "schedule": lambda: gx.sgd(rate),
    "partial": lambda: gx.sgd(jax.tree_util.Partial(rate)),
    "joined": lambda: gx.sgd(gx.join_schedules([rate, rate], [5])),
    "injected": lambda: gx.inject_hyperparams(gx.sgd)(rate),
    "shared member": lambda: gx.chain(SHARED),
    "MultiSteps": lambda: gx.chain(gx.MultiSteps(SHARED, 1)),
    "link with methods": lambda: gx.chain(Link()),
    "factory": reads_a_global,
}


@pytest.mark.parametrize("make", READERS.values(), ids=READERS)
def test_each_run_of_a_sweep_trains_at_its_own_rate(make):
    kept = []
    for SWEEP["peak"] in 0.1, 0.5:
        kept.append(make())
        assert step(kept[-1]) == [-SWEEP["peak"]] * 2


def test_a_train_state_and_an_nnx_optimizer_train_at_their_own_rate():
    linen = jax.jit(lambda state: state.apply_gradients(grads=ONES).params["a"])

    @nnx.jit
    def train(optimizer, model):
        optimizer.update(model, nnx.grad(lambda m: m.w[...])(model))

    for SWEEP["peak"] in 0.1, 0.5:
        state = TrainState.create(apply_fn=None, params=ONES, tx=gx.sgd(rate))
        model = nnx.Dict(w=nnx.Param(jnp.ones(())))
        train(nnx.Optimizer(model, gx.sgd(rate), wrt=nnx.Param), model)
        assert [linen(state), model.w[...]] == pytest.approx([1 - SWEEP["peak"]] * 2)


def test_a_parameter_trains_once_its_name_leaves_the_frozen_set():
    frozen, members = {"a"}, {True: gx.set_to_zero(), False: gx.sgd(1.0)}

    def labels(params):
        return {name: name in frozen for name in params}

    first = gx.partition(members, labels)
    assert step(first) == [0, -1]
    frozen.clear()
    assert step(gx.partition(members, labels)) == [-1, -1]


@pytest.mark.parametrize("container", [dict, collections.OrderedDict, nnx.State])
def test_arguments_that_change_in_place_reach_only_the_next_optimizer(container):
    size, mask = np.array(0.25), container({"a": True, "b": False})
    first = gx.masked(gx.sgd(size), mask)
    size[...], mask["b"] = 0.5, True
    assert step(gx.masked(gx.sgd(size), mask)) == [-0.5, -0.5]
    assert step(first) == [-0.25, 1]


def test_the_order_of_keywords_counts_where_it_changes_the_result():
    @recipe
    def in_order(**links):
        return gx.chain(*links.values())

    clip, scale = gx.clip(1.0), gx.scale(3.0)
    first, second = in_order(a=clip, b=scale), in_order(b=scale, a=clip)
    assert (step(first), step(second)) == ([3, 3], [1, 1])
    assert first == in_order(a=clip, b=scale)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gx.sgd(np.full(5000, 0.1)),
        lambda: gx.sgd(jnp.float32(0.1)),
        lambda: gx.add_noise(1.0, 0.5, jax.random.key(1)),
        lambda: gx.adamw(gx.linear_schedule(1, 0, 5), mu_dtype=float, mask=FrozenDict(a=True)),
        lambda: gx.chain(gx.MultiSteps(gx.sgd(1), 2, should_skip_update_fn=gx.skip_not_finite)),
        lambda: gx.inject_hyperparams(gx.adam)(0.1),
        lambda: gx.partition({Group.FAST: gx.sgd(1), Group.SLOW: gx.sgd(2)}, Group.FAST),
    ],
)
def test_optimizers_of_values_are_equal_also_through_a_pickle(make):
    assert len({make(), make(), pickle.loads(pickle.dumps(make()))}) == 1


def test_numbers_that_python_calls_equal_stay_apart():
    assert len({gx.constant_schedule(x) for x in (1, 1.0, True, 0.0, -0.0)}) == 5
    assert gx.scale(jnp.asarray(1.0)) != gx.scale(jnp.ones(()))


def test_an_optimizer_with_a_function_is_itself_through_copies_and_within_one_pickle():
    state = TrainState.create(apply_fn=None, params=ONES, tx=gx.adam(rate))
    assert jax.tree.structure(copy.deepcopy(state)) == jax.tree.structure(state)
    first, second = pickle.loads(pickle.dumps((state, state.replace(step=1))))
    assert first.tx == second.tx != state.tx
    assert jax.tree.structure(first.replace(tx=state.tx)) == jax.tree.structure(state)


def test_the_same_recipe_asks_only_for_the_same_functions():
    foreign = optax.sgd(0.1)

    def make(size):
        partial = functools.partial(gx.skip_large_updates, max_squared_norm=size)
        inner = gx.chain(gx.sgd(rate), foreign, gx.scale(np.full(5000, size)))
        return gx.MultiSteps(inner, 2, should_skip_update_fn=partial)

    assert make(1.0) != make(1.0)
    assert same_recipe(make(1.0), make(1.0))
    assert same_recipe(gx.sgd(1), gx.sgd(1.0))
    assert same_recipe(foreign, optax.GradientTransformation(*foreign))
    assert not same_recipe(make(1.0), make(2.0))
    assert not same_recipe(foreign, optax.sgd(0.1))
    assert not same_recipe(gx.sgd(rate), gx.sgd(lambda count: 0.0))


def test_integer_hyperparameters_compile_nothing_new(caplog):
    def eager(i):
        tx = gx.chain(gx.clip(i), gx.sgd(i))
        return tx.update(ONES, tx.init(ONES))[0]["a"]

    eager(1)
    with jax.log_compiles():
        assert [float(eager(i)) for i in (2, 3, 10**10)] == [-2, -3, -1e10]
    assert caplog.messages == []


def test_enum_members_are_labels():
    members = {Group.SLOW: gx.sgd(0.5, 0.9), Group.FAST: gx.inject_hyperparams(gx.sgd)(2.0)}
    tx = gx.partition(members, {"a": Group.FAST, "b": Group.SLOW})
    assert step(tx) == [-2, -0.5]
    assert "Group.FAST" in repr(tx)
    state = tx.update(ONES, tx.init(ONES))[1]
    assert gx.hyperparams(state, tx)["Group.FAST/learning_rate"] == 2
    assert gx.to_flat(gx.migrate(tx, state, ONES, ONES, old_tx=tx)) == gx.to_flat(state)


POSTPONED = """
from __future__ import annotations
import graftax as gx
from graftax._core.factory.arguments import Decay, Rate
from graftax._core.factory.recipe import recipe

@recipe
def mine(rate: Rate, decay: Decay | None = None, note: OnlyForTypeCheckers = None):
    def update(updates, state: gx.TraceState):
        return updates, state
    return gx.GradientTransformation(gx.trace(0.5).init, update)
"""


def test_postponed_annotations_are_checked():
    exec(POSTPONED, scope := {})
    with pytest.raises(ValueError, match=r"mine: decay must be in \[0, 1\)"):
        scope["mine"](rate, 1.5)
    with pytest.raises(TypeError, match="mine needs a TraceState"):
        scope["mine"](rate).update(ONES, gx.EmptyState())


def test_a_tree_past_the_limit_is_refused_as_parameters_and_as_a_mask():
    tree = True
    for _ in range(40):
        tree = [tree, tree]
    with pytest.raises(ValueError, match="more than the limit"):
        gx.masked(gx.adam(0.1), True).init(tree)
    with pytest.raises(ValueError, match="more than the limit"):
        gx.masked(gx.adam(0.1), tree)
