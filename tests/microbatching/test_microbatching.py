import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import graftax as gx
from graftax.microbatching import AccumulationType as Kind
from graftax.microbatching import micro_grad, micro_vmap, microbatch, reshape_batch_axis
from support.compare import assert_close, assert_equal, layout
from support.devices import make_mesh

RNG = np.random.default_rng(0)
W, X, Y = (RNG.normal(size=shape).astype(np.float32) for shape in [(3,), (8, 3), (8,)])


def loss(w, x, y):
    return jnp.sum((x @ w - y) ** 2)


def same(x):
    return x


def each_kind(m):
    return {kind.name: kind for kind in m.AccumulationType}


def for_each_kind(result):
    return dict.fromkeys(Kind.__members__, result)


def positional(m):
    """An accumulator that shows the order of the microbatches, and their indices."""
    return m.Accumulator(
        init=lambda result: jnp.zeros_like(result["w"]),
        update=lambda carry, result, index: 2 * carry + result["w"] + index,
        finalize=lambda carry: [-carry],
        aggregate=lambda results: {"w": results["w"].max(0)},
    )


CALLS = {
    "reshape": lambda m: m.reshape_batch_axis({"x": X.T, "none": None}, 2, axis=1),
    "kinds": lambda m: m.microbatch(for_each_kind, 0, 2, each_kind(m))(X),
    "padding": lambda m: [
        m.microbatch(for_each_kind, 0, 2, each_kind(m), num_real_microbatches=real)(X)
        for real in (0, 3)
    ],
    "traced_padding": lambda m: jax.jit(
        lambda real: m.microbatch(for_each_kind, 0, 2, each_kind(m), num_real_microbatches=real)(X)
    )(3),
    "scalars_stack": lambda m: m.microbatch(loss, (1, 2), 2, m.AccumulationType.CONCAT)(W, X, Y),
    "keywords_and_axes": lambda m: m.microbatch(
        lambda x, y, mode: loss(W, x.T, y) * len(mode), 0, 4, argnames="y", in_axes=(1, 0)
    )(X.T, y=Y, mode="train"),
    "own_accumulator": lambda m: m.microbatch(lambda x: {"w": x}, 0, 2, positional(m))(X),
    "through_grad": lambda m: jax.grad(m.microbatch(loss, (1, 2), 2))(W, X, Y),
    "vmap": lambda m: [
        m.micro_vmap(
            lambda w, x: for_each_kind(w * x),
            (None, 1),
            microbatch_size=size,
            accumulator=each_kind(m),
            num_real_microbatches=3,
        )(W, X.T)
        for size in (2, None)
    ],
    "vmap_own_accumulator": lambda m: m.micro_vmap(
        lambda x: {"w": x}, microbatch_size=4, accumulator=positional(m)
    )(X),
    "grad": lambda m: m.micro_grad(
        lambda w, x, y: (loss(w, x, y), {"x": x}),
        has_aux=True,
        batch_argnums=(1, 2),
        microbatch_size=2,
        accumulator=m.AccumulationType.MEAN,
        transform_fn=jnp.tanh,
        metrics_fn=jnp.linalg.norm,
    )(W, X, Y),
    "grad_of_bare_examples": lambda m: m.micro_grad(
        lambda w, x, *, y: (x @ w - y) ** 2, argnums=(0, 1), keep_batch_dim=False
    )(W, X, y=Y),
    "by_position_or_keyword": lambda m: [
        m.microbatch(loss, 2, 2, argnames="x")(W, X, y=Y),
        m.micro_vmap(loss, (None, 0, None), microbatch_size=2)(W, y=Y, x=X),
        m.micro_grad(loss, batch_argnums=(1, 2))(w=W, x=X, y=Y),
    ],
}


@pytest.mark.sample("padding", "vmap")
@pytest.mark.parametrize("name", CALLS)
def test_results_are_optax_s(name):
    with jax.numpy_dtype_promotion("standard" if "own" in name else "strict"):
        got = CALLS[name](gx.microbatching)
    want = CALLS[name](optax.microbatching)
    assert layout(got) == layout(want)
    assert_close(got, want, 1e-5)


@pytest.mark.sample("microbatch-1-False")
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(("wrap", "size"), [(microbatch, 1), (micro_vmap, 1), (micro_vmap, None)])
def test_bfloat16_results_are_rounded_only_once(wrap, size, x64):
    kinds = [Kind.SUM, Kind.MEAN, Kind.RUNNING_MEAN]
    with jax.enable_x64(x64):
        run = wrap(lambda x: [x.sum()] * 3, 0, microbatch_size=size, accumulator=kinds)
        got = run((jnp.arange(1024) % 4).astype(jnp.bfloat16))
        assert_equal(got, [jnp.bfloat16(1536), jnp.bfloat16(1.5), jnp.bfloat16(1.5)])


def test_a_float16_mean_survives_a_sum_that_overflows():
    large = jnp.full(8, 60_000, jnp.float16)
    assert micro_vmap(same, microbatch_size=4, accumulator=Kind.MEAN)(large) == 60_000


def test_the_mean_of_integers_is_a_float():
    assert microbatch(jnp.sum, 0, 1, Kind.MEAN)(jnp.arange(4)) == 1.5


def test_an_empty_batch_gives_zeros():
    got = micro_vmap(for_each_kind, microbatch_size=2, accumulator=each_kind(gx.microbatching))
    assert_equal(got(X[:0]), {**for_each_kind(0 * W), "CONCAT": X[:0]})


def test_a_traced_count_past_the_end_runs_every_microbatch_once():
    total = jax.jit(lambda real: microbatch(jnp.sum, 0, 2, num_real_microbatches=real)(Y))(9)
    assert total == pytest.approx(Y.sum())


def test_microbatches_that_are_not_real_are_not_run():
    poisoned = np.where(np.arange(8) % 4 == 3, np.nan, 1).astype(np.float32)
    assert microbatch(jnp.sum, 0, 2, num_real_microbatches=3)(poisoned) == 6


def test_the_function_is_traced_once_and_gets_other_arguments_as_they_are():
    calls, options = [], {"mode": "train"}
    microbatch(lambda x, given: calls.append(given) or x.sum(), 0, 2)(X, options)
    assert len(calls) == 1
    assert calls[0] is options


def test_without_a_size_the_function_is_returned():
    assert microbatch(loss, 1, None) is loss


@pytest.mark.parametrize("in_axes", [0, (-1, 0), ({"x": 0, "w": None}, 0)])
def test_micro_vmap_takes_the_axes_that_vmap_takes(in_axes):
    def fun(tree, y):
        return tree["x"] * tree["w"] + y

    args = {"x": Y, "w": 2 * Y}, Y
    got = micro_vmap(fun, in_axes, microbatch_size=4)(*args)
    assert_close(got, jax.vmap(fun, in_axes)(*args))


@pytest.mark.parametrize("mode", ["Auto", "Explicit", "shard_map"])
def test_a_sharded_batch_gives_the_whole_gradient_and_no_example_moves(mode):
    kind = jax.sharding.AxisType.Auto if mode == "Auto" else jax.sharding.AxisType.Explicit
    run = micro_grad(loss, batch_argnums=(1, 2), microbatch_size=2)
    want = jax.grad(loss)(W, X, Y), (X @ W - Y) ** 2

    def step(w, x, y):
        gradient, examples = run(w, x, y)
        return gradient, examples.values

    def on_each_device(w, x, y):
        gradient, values = step(jax.lax.pcast(w, "data", to="varying"), x, y)
        return jax.lax.psum(gradient, "data"), values

    specs = P(), P("data"), P("data")
    with jax.set_mesh(make_mesh((2,), ("data",), axis_types=(kind,))):
        by_hand = jax.shard_map(on_each_device, in_specs=specs, out_specs=specs[:2])
        args = jax.device_put((W, X, Y), specs)
        compiled = jax.jit(by_hand if mode == "shard_map" else step).lower(*args).compile()
        got = compiled(*args)
    assert_close(got, want)
    assert not any(op in compiled.as_text() for op in ("all-gather", "all-to-all", "permute"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: microbatch(same, 0, 0), ValueError, "microbatch_size"),
        (lambda: micro_grad(loss, microbatch_size=1.5), ValueError, "microbatch_size"),
        (lambda: microbatch(same, 0, 3)({"x": X}), ValueError, "'args/0/x' has a batch of 8"),
        (lambda: reshape_batch_axis({"x": X}, 3), ValueError, "'x' has a batch of 8"),
        (lambda: microbatch(same, 0, 2)([X, 1.0]), ValueError, "'args/0/1'.*no batch axis"),
        (lambda: microbatch(loss, (1, 2), 2)(W, X, Y[:4]), ValueError, "8 at 'args/1' and 4 at"),
        (lambda: microbatch(loss, (), 2)(W, X, Y), ValueError, "no argument"),
        (lambda: microbatch(loss, (1, 2), 2)(W, X), TypeError, "argument 2"),
        (lambda: microbatch(loss, 1, 2, argnames="z")(W, X, Y), TypeError, "argument 'z'"),
        (lambda: microbatch(loss, (1, 2), 2, in_axes=[0]), ValueError, "in_axes"),
        (lambda: micro_vmap(loss, (0,), microbatch_size=2)(W, X, Y), ValueError, "in_axes"),
        (lambda: microbatch(same, 0, 2, "sum"), ValueError, "AccumulationType.SUM"),
        (lambda: microbatch(same, 0, 2, {"a": Kind.SUM})({"b": X}), ValueError, "'a'.*'b'"),
        (lambda: microbatch(same, 0, 2, [None])([X]), ValueError, "'0' has no accumulator"),
        (lambda: microbatch(same, 0, 2, num_real_microbatches=5)(X), ValueError, "from 0 to 4"),
        (lambda: micro_vmap(same, out_axes=1), NotImplementedError, "out_axes"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
