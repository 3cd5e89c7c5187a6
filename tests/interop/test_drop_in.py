"""Programs and libraries that were written for optax run on graftax with no adapter."""

import dataclasses
import pathlib
import pickle
import subprocess
import sys
import tomllib
import warnings

import blackjax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import optimistix as optx
import pytest
from flax.core import FrozenDict
from jax.experimental.sparse import BCOO

import graftax as gx
from support.catalog import cases
from support.compare import assert_close

ONES = {"a": jnp.ones(3), "b": jnp.ones(3)}
MASK = {"a": True, "b": False}


def agree(program):
    ours = program(gx)
    assert_close(ours, program(optax), 1e-4)
    return ours


def once(tx, grads=ONES, params=ONES, **extra_args):
    return tx.update(grads, tx.init(ONES), params, **extra_args)[0]


def with_plateau(lib):
    return lib.chain(lib.sgd(0.1), lib.contrib.reduce_on_plateau(0.5, patience=1, rtol=0.5))


@pytest.mark.parametrize("make", [lambda lib: lib.adam(0.1), with_plateau], ids=["adam", "plateau"])
def test_numpyro_trains(make):
    def model():
        mean = numpyro.param("mean", 0.0)
        numpyro.sample("x", numpyro.distributions.Normal(mean), obs=2.0)

    def fit(lib):
        svi = numpyro.infer.SVI(model, lambda: None, make(lib), numpyro.infer.Trace_ELBO())
        return svi.run(jax.random.key(0), 10, progress_bar=False).params

    assert 0.3 < agree(fit)["mean"] < 2


def test_blackjax_fits_a_posterior():
    def fit(lib):
        vi = blackjax.meanfield_vi(lambda x: -jnp.sum((x - 2) ** 2), lib.adam(0.1), 2)
        keys = jax.random.split(jax.random.key(0), 10)
        return jax.lax.scan(lambda state, key: vi.step(key, state), vi.init(jnp.zeros(1)), keys)[0]

    assert agree(lambda lib: fit(lib).mu) > 0.3


def test_a_batch_of_optimistix_solvers_is_made_by_vmap_over_the_rate():
    def solve(solver):
        options = {"max_steps": 3, "throw": False}
        return optx.minimise(lambda y, _: y**2, solver, jnp.ones(()), **options).value

    def sweep(lib):
        make = eqx.filter_vmap(lambda rate: optx.OptaxMinimiser(lib.sgd(rate), 1e-6, 1e-6))
        return eqx.filter_vmap(solve)(make(jnp.array([0.1, 0.2])))

    assert_close(agree(sweep), jnp.array([0.8, 0.6]) ** 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: gx.chain(gx.clip(5.0), gx.sgd(gx.linear_schedule(rate, 0.0, 4))),
        lambda rate: gx.inject_hyperparams(gx.sgd)(rate),
        lambda rate: gx.masked(gx.MultiSteps(gx.sgd(rate), 1).gradient_transformation(), MASK),
    ],
)
def test_vmap_returns_an_optimizer_of_traced_arguments(make):
    with jax.checking_leaks():
        batch = jax.vmap(make)(jnp.array([1.0, 2.0]))
        assert jax.jit(jax.vmap(once))(batch)["a"][:, 0].tolist() == [-1, -2]
    second = jax.tree.map(lambda x: x[1], batch)
    assert once(second)["a"][0] == -2
    assert len({second, second}) == 1


def test_optax_s_combinators_pass_extra_arguments_on():
    tx = optax.chain(optax.clip(1.0), gx.contrib.reduce_on_plateau())
    assert tx.update(ONES, tx.init(ONES), value=3.0)[1][1].best_value == 3


def test_a_transformation_made_before_optax_is_imported_passes_for_its_own():
    code = (
        "import graftax as gx; tx = gx.sgd(0.1); assert tx.__class__ is type(tx); import optax;"
        "assert isinstance(tx, optax.GradientTransformationExtraArgs)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_passing_for_optax_s_class_changes_nothing_else():
    plain = gx.GradientTransformation(*gx.sgd(0.1))
    assert isinstance(plain, optax.GradientTransformation)
    assert not isinstance(plain, optax.GradientTransformationExtraArgs)
    for value in plain, gx.sgd(0.1), gx.MaskedNode():
        copies = value.__class__(*value), value._replace(), pickle.loads(pickle.dumps(value))
        assert [(type(copy), copy) for copy in copies] == [(type(value), value)] * 3


@pytest.mark.full
@pytest.mark.parametrize("case", [case for case in cases() if not case.own], ids=str)
def test_every_state_that_optax_made_keeps_its_classes(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = case.subject(optax)
    ours, params = dataclasses.replace(case.subject(), prepare=theirs.prepare), theirs.params()
    state = jax.eval_shape(theirs.tx.init, params)
    new = jax.eval_shape(ours.update, params, state)[1]
    assert jax.tree.structure(new) == jax.tree.structure(state)


def test_a_state_that_optax_made_is_the_carry_of_a_scan():
    def make(lib):
        members = {True: lib.adam(0.1), False: optax.sgd(0.1, 0.9)}
        return lib.chain(lib.inject_hyperparams(lib.clip)(0.5), lib.partition(members, MASK))

    def train(lib):
        step = lambda state, _: make(lib).update(ONES, state)[::-1]  # noqa: E731
        return jax.lax.scan(step, make(optax).init(ONES), length=3)

    agree(train)


def test_a_foreign_link_knows_the_holes_of_masked():
    def is_hole(x):
        return isinstance(x, optax.MaskedNode)

    def update(updates, state, params=None):
        found = jax.tree.leaves(updates, is_leaf=is_hole)
        return jax.tree.map(lambda g: g * sum(map(is_hole, found)) * 2, updates), state

    link = optax.GradientTransformation(optax.init_empty_state, update)
    assert agree(lambda lib: once(lib.masked(link, MASK)))["a"][0] == 2


def test_tree_maths_broadcasts():
    small, large = {"w": jnp.arange(3.0)}, {"w": jnp.ones((8, 3))}
    agree(lambda lib: (lib.tree.add(small, large, small), lib.tree.add_scale(small, 2.0, large)))


@pytest.mark.parametrize("zero", [0.0, jnp.zeros(())], ids=["number", "array"])
def test_a_link_may_freeze_a_leaf_with_a_scalar(zero):
    def train(lib):
        link = lib.stateless(lambda updates, params: {**updates, "b": zero})
        pair = lib.GradientTransformation(link.init, lambda g, s, p=None: ({**g, "b": zero}, s))
        txs = [link, pair, lib.chain(lib.adam(0.1), pair), lib.chain(link, lib.sgd(0.1))]
        txs += [lib.chain(link, lib.adam(0.1)), lib.chain(pair, lib.adamw(0.1, weight_decay=0))]
        return [lib.apply_updates(ONES, once(tx)) for tx in txs]

    assert all(params["b"].tolist() == [1, 1, 1] for params in agree(train))


def test_only_a_link_s_scalar_is_spread_over_a_leaf():
    tx = gx.chain(gx.stateless(lambda g, _: {**g, "b": g["b"].sum()}), gx.trace(0.5))
    assert jax.jit(lambda: once(tx))()["b"].tolist() == [3, 3, 3]
    with pytest.raises(ValueError, match=r"If a link of yours .* pass params"):
        once(tx, params=None)
    with pytest.raises(ValueError, match=r"'b', updates has shape \(\)"):
        once(tx, {**ONES, "b": jnp.ones(())})


def test_parameters_in_other_containers_are_checked_by_path():
    agree(lambda lib: once(lib.adam(0.1), params=FrozenDict(ONES)))
    with pytest.raises(ValueError, match=r"'b'.*\(3,\).*\(2,\)"):
        once(gx.adam(0.1), params=FrozenDict(ONES, b=jnp.ones(2)))


def test_a_state_that_only_reports_may_be_none():
    grads = jnp.array([jnp.nan, 1.0])
    agree(lambda lib: lib.zero_nans().update(grads, None))
    agree(lambda lib: lib.snapshot("sum", jnp.sum).update(ONES["a"], None))


def test_a_schedule_takes_its_step_by_name():
    agree(lambda lib: lib.warmup_cosine_decay_schedule(0.0, 1.0, 5, 10)(step=3))
    agree(lambda lib: lib.linear_schedule(0.0, 1.0, 5)(count=3))


def test_the_version_is_the_one_that_is_built():
    cargo = tomllib.loads((pathlib.Path(__file__).parents[2] / "Cargo.toml").read_text())
    assert gx.__version__ == cargo["workspace"]["package"]["version"]


def search(**extra_args):
    return once(gx.lbfgs(), **{"value": 1.0, "grad": ONES, "value_fn": pair, **extra_args})


def pair(params):
    return gx.tree.sum(params), {"accuracy": 1.0}


SPARSE = {**ONES, "b": BCOO.fromdense(np.ones(3, np.float32))}
MLP = eqx.nn.MLP(1, 1, 1, 1, key=jax.random.key(0))
FAULTS = {
    r"'activation' \(a .*eqx.filter": lambda: gx.chain(gx.adam(0.1)).init(MLP),
    r"value_fn must give the loss alone, but gave a tuple.*\[0\]": search,
    "value must give the loss alone": lambda: search(value=pair(ONES)),
    "from_state: value_fn must give the loss alone": lambda: gx.value_and_grad_from_state(pair)(
        ONES, state=gx.lbfgs().init(ONES)
    ),
    "obj_fn must give the loss alone": lambda: once(gx.contrib.sophia(0.1), obj_fn=pair),
    "updates has a sparse array at 'b'.*todense": lambda: once(gx.adam(0.1), SPARSE, None),
    "has a sparse array at 'b'.*todense": lambda: once(gx.sgd(0.1), SPARSE),
    "sparse array at 'b'.*todense": lambda: gx.apply_updates(ONES, SPARSE),
    "only params has 'b'": lambda: once(gx.sgd(0.1), {"a": ONES["a"]}),
    r"'b'.*shape \(\).*\(3,\)": lambda: once(gx.sgd(0.1), {**ONES, "b": jnp.ones(())}),
    r"tree_y has shape \(2,\)": lambda: gx.tree.add(jnp.ones(3), jnp.ones(2)),
    r"updates has shape \(2,\)": lambda: gx.apply_updates(jnp.ones(3), jnp.ones(2)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_that_is_not_the_state_s_gets_its_own_cause_and_fix(message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        FAULTS[message]()
    assert "migrate" not in str(caught.value)


def test_a_state_that_does_not_fit_is_sent_to_migrate():
    with pytest.raises(ValueError, match=r"the state's mu.*gx\.migrate"):
        once(gx.adam(0.1), {**ONES, "b": jnp.ones(2)}, None)
