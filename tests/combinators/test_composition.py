import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import graftax as gx
from support.compare import assert_close, assert_equal
from support.training import make, run

PARAMS = make({"a": (2,), "b": (2,), "c": (2,)})
ONES = jax.tree.map(jnp.ones_like, PARAMS)

COMBINATORS = {
    "chain": lambda tx: gx.chain(gx.identity(), tx),
    "named_chain": lambda tx: gx.named_chain(("only", tx)),
    "masked": lambda tx: gx.masked(tx, True),
    "partition": lambda tx: gx.partition({"all": tx}, "all"),
    "parallel": lambda tx: gx.parallel(tx, gx.set_to_zero()),
    "inject": lambda tx: gx.inject_hyperparams(lambda k: gx.chain(tx, gx.scale(k)))(1.0),
}


def once(tx, grads, params=None, **extra):
    return tx.update(grads, tx.init(grads if params is None else params), params, **extra)[0]


def times(updates, state, factor):
    return jax.tree.map(lambda g: factor * g, updates), state


@pytest.mark.parametrize("combine", COMBINATORS.values(), ids=COMBINATORS)
@pytest.mark.parametrize(
    "foreign",
    [
        optax.scale(3.0),
        optax.chain(optax.scale(3.0)),
        (lambda params: (), lambda g, state: times(g, state, 3.0)),
        (lambda params: (), lambda g, state, params=None, *, gain: times(g, state, gain)),
        (lambda params: (), lambda g, state, params, **extra: times(g, state, extra["gain"])),
    ],
)
def test_a_foreign_pair_gets_the_extra_arguments_that_it_accepts(combine, foreign):
    got = once(combine(foreign), ONES, PARAMS, gain=3.0, unrelated=None)
    assert_close(got, times(ONES, (), 3.0)[0])


@pytest.mark.parametrize("thin", ["updates", "the state"])
def test_a_foreign_link_cannot_broadcast(thin):
    tx, right, wrong = gx.chain(optax.trace(0.9)), {"w": jnp.ones(3)}, {"w": jnp.ones(1)}
    grads, state = (wrong, tx.init(right)) if thin == "updates" else (right, tx.init(wrong))
    with pytest.raises(ValueError, match=rf"w', {thin} has shape \(1,\).*\(3,\)"):
        tx.update(grads, state, right)


def test_our_transformations_work_inside_optax_s():
    def build(lib):
        return optax.chain(optax.masked(lib.adamw(0.1), {"a": True, "b": False, "c": True}))

    assert_close(run(build(gx), PARAMS), run(build(optax), PARAMS))


def test_a_missing_argument_names_who_needs_it():
    with pytest.raises(ValueError, match="add_decayed_weights in adamw needs params"):
        once(gx.chain(gx.adamw(0.1)), ONES)

    def by_loss(g, state, params=None, *, value):
        return times(g, state, value)

    with pytest.raises(TypeError, match="needs value"):
        once(gx.chain((lambda params: (), by_loss)), ONES)


def test_what_is_not_a_transformation_is_refused_with_the_fix():
    with pytest.raises(TypeError, match=r"link 1 .* Call the factory: adam"):
        gx.chain(gx.clip(1.0), gx.adam)
    with pytest.raises(TypeError, match="Unpack the list"):
        gx.chain([gx.clip(1.0), gx.sgd(1.0)])
    with pytest.raises(ValueError, match="two links are called 'a'"):
        gx.named_chain(("a", gx.identity()), ("a", gx.identity()))


def test_another_optimizer_s_state_is_refused():
    with pytest.raises(ValueError, match=r"tuple of 3 states.*gx\.migrate"):
        gx.adamw(0.1).update(ONES, gx.adam(0.1).init(PARAMS), PARAMS)
    with pytest.raises(TypeError, match="needs a ScaleByAdamState"):
        gx.scale_by_adam().update(ONES, optax.scale_by_belief().init(PARAMS))


def test_parallel_members_overlap_and_keep_no_state_outside_their_masks():
    masks = [gx.tree.mask(PARAMS, "a", "b"), gx.tree.mask(PARAMS, "b")]
    tx = gx.parallel(gx.sgd(1.0, momentum=0.5), gx.sgd(10.0, momentum=0.5), masks=masks)
    assert {key: x[0] for key, x in once(tx, ONES).items()} == {"a": -1, "b": -11, "c": 0}
    assert len(jax.tree.leaves(tx.init(PARAMS))) == 3


def test_parallel_combines_leaf_by_leaf():
    masks = [None, gx.tree.mask(PARAMS, "a")]
    tx = gx.parallel(gx.scale(-2.0), gx.scale(3.0), masks=masks, combine=jnp.maximum)
    assert {key: x[0] for key, x in once(tx, ONES).items()} == {"a": 3, "b": 0, "c": 0}


def test_an_equinox_module_of_bools_or_labels_is_data():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    grads = jax.tree.map(jnp.ones_like, model)
    mask = jax.tree.map(lambda x: x.ndim > 1, model)
    labels = jax.tree.map(lambda x: "double" if x.ndim > 1 else "keep", model)
    partition = gx.partition({"double": gx.scale(2.0), "keep": gx.identity()}, labels)
    for tx in gx.masked(gx.scale(2.0), mask), partition:
        updates = once(tx, grads)
        assert (updates.weight[0, 0], updates.bias[0]) == (2, 1)


def test_a_mask_built_from_nnx_state_is_matched_by_path():
    model = nnx.Sequential(*(c(2, rngs=nnx.Rngs(0)) for c in [nnx.BatchNorm, nnx.LayerNorm]))
    mask = gx.tree.mask(nnx.state(model), "layers/0")
    tx = gx.chain(gx.masked(gx.sgd(2.0, momentum=0.5), mask), gx.scale(0.25))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    assert [layer.scale[0] for layer in model.layers] == [0.5, 1.25]


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (gx.masked(gx.sgd(1.0), {"a": True, "b": False}), "no entry for 'c'"),
        (gx.masked(gx.sgd(1.0), ONES), r"float32\[2\] at 'a'.*one Python bool"),
        (gx.partition({"x": gx.sgd(1.0)}, {"a": "x", "b": "y", "c": "x"}), "'b', such as 'y'"),
    ],
)
def test_a_mask_or_label_that_does_not_fit_is_refused_with_its_path(tx, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tx.init(PARAMS)


def test_changing_a_mask_afterwards_does_not_reach_the_transformation():
    mask = {"a": True, "b": True, "c": True}
    tx = gx.masked(gx.set_to_zero(), mask)
    mask["a"] = False
    assert_equal(once(tx, ONES)["a"], jnp.zeros(2))
