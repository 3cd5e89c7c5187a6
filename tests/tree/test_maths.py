import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import graftax as gx
from support.compare import assert_close, assert_equal, layout
from support.devices import make_mesh

KEY = jax.random.key(3)


def drawn(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)

    def leaf(*shape):
        values = rng.normal(size=shape) + 1j * rng.normal(size=shape)
        return jnp.asarray(values if np.dtype(dtype).kind == "c" else values.real, dtype)

    return {"w": leaf(2, 3), "rest": [leaf(), None, leaf(0)]}


ANY_DTYPE = {
    "add": lambda t, x, y: t.add(x, y, x),
    "sub": lambda t, x, y: t.sub(x, y),
    "mul": lambda t, x, y: t.mul(x, y),
    "div": lambda t, x, y: t.div(x, y),
    "scale": lambda t, x, y: t.scale(0.3, x),
    "add_scale": lambda t, x, y: t.add_scale(x, -0.3, y),
    "where": lambda t, x, y: (t.where(True, x, y), t.where(jnp.array(False), x, y)),
    "conj_and_real": lambda t, x, y: (t.conj(x), t.real(x)),
    "sum": lambda t, x, y: (t.sum(x), t.sum(x, associative_reduction=True)),
    "vdot": lambda t, x, y: t.vdot(x, y),
    "norm": lambda t, x, y: [t.norm(x, o, s) for o in (None, 1, "inf") for s in (False, True)],
    "allclose": lambda t, x, y: (t.allclose(x, y), t.allclose(x, x), t.allclose(x, y, atol=9)),
    "random_like": lambda t, x, y: t.random_like(KEY, x),
    "moment": lambda t, x, y: [t.update_moment(x, y, 0.9, order) for order in (1, 3)],
    "norm_moment": lambda t, x, y: t.update_moment_per_elem_norm(x, y, 0.9, 2),
    "infinity_moment": lambda t, x, y: t.update_infinity_moment(x, t.real(y), 0.9, 0.1),
    "bias_correction": lambda t, x, y: t.bias_correction(x, 0.999, jnp.int32(3)),
}
REAL_ONLY = {
    "clip": lambda t, x, y: (t.clip(x, -0.2, 0.4), t.clip(x, max_value=0)),
    "extremes": lambda t, x, y: (t.max(x), t.min(x)),
    "fills": lambda t, x, y: (t.zeros_like(x), t.ones_like(x, jnp.int32), t.full_like(x, 2.5)),
    "batch_shape": lambda t, x, y: t.batch_shape(x, (2, 1)),
    "casts": lambda t, x, y: t.cast_like(y, t.cast(x, jnp.bfloat16)),
    "keys": lambda t, x, y: t.unwrap_random_key_data([t.split_key_like(KEY, x), y]),
    "sampler": lambda t, x, y: t.random_like(KEY, x, jax.random.rademacher, jnp.int32),
    "scalar_leaves": lambda t, x, y: t.mul(x, jax.tree.map(jnp.sum, y)),
}


def assert_same(got, want, rtol=1e-5):
    assert layout(got) == layout(want)
    assert_close(got, want, rtol)


@pytest.mark.sample("add", "add_scale", "vdot", "moment", "casts")
@pytest.mark.parametrize("name", [*ANY_DTYPE, *REAL_ONLY])
def test_real_trees_give_optax_s_numbers_and_dtypes(name):
    call, x, y = {**ANY_DTYPE, **REAL_ONLY}[name], drawn(0), drawn(1)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = call(gx.tree, x, y)
    assert_same(got, call(optax.tree, x, y))


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "rtol"), [(np.complex64, 1e-4), (np.float64, 1e-12)])
def test_complex_and_float64_trees_give_optax_s_numbers_under_jit(dtype, rtol):
    def everything(t, x, y):
        return {name: call(t, x, y) for name, call in ANY_DTYPE.items()}

    with jax.enable_x64(dtype is np.float64):
        x, y = drawn(0, dtype), drawn(1, dtype)
        got, want = (jax.jit(functools.partial(everything, t))(x, y) for t in (gx.tree, optax.tree))
        assert_same(got, want, rtol)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_elementwise_results_have_optax_s_dtypes(dtype, x64):
    with jax.enable_x64(x64):
        x = drawn(0, dtype)
        for name in ANY_DTYPE.keys() - {"sum", "vdot", "norm"}:
            got, want = (
                jax.eval_shape(functools.partial(ANY_DTYPE[name], t), x, x)
                for t in (gx.tree, optax.tree)
            )
            assert layout(got) == layout(want), name


def test_tree_utils_has_every_function_and_the_deprecated_spellings():
    for name in dir(optax.tree_utils):
        if name.startswith("tree_"):
            assert getattr(gx.tree_utils, name) is getattr(gx.tree, name.removeprefix("tree_"))
    old, x = gx.tree_utils, [jnp.array([3.0, -4.0])]
    norms = old.tree_l1_norm(x), old.tree_l2_norm(x, squared=True), old.tree_linf_norm(x)
    assert norms == (7, 25, 4)
    assert old.tree_add_scalar_mul(x, 2.0, old.tree_scalar_mul(-1.0, x))[0].tolist() == [-3, 4]


def test_many_bfloat16_leaves_add_up_exactly():
    ones = [jnp.ones((), jnp.bfloat16)] * 1024
    assert gx.tree.norm(ones) == 32
    assert gx.tree.sum(ones) == gx.tree.vdot(ones, ones) == gx.tree.norm(ones, 1) == 1024
    assert gx.tree.add(*ones[:300]) == 300


def test_float16_squares_and_factors_keep_their_range():
    x = jnp.array([300, 400], jnp.float16)
    assert gx.tree.norm(x) == 500
    assert gx.tree.vdot(x, x) == gx.tree.norm(x, squared=True) == 250_000
    assert_close(gx.tree.scale(1e-8, 100 * x), np.array([3e-4, 4e-4]), 1e-3)
    assert_close(gx.tree.update_moment(x, 0 * x, 0.999, 2), np.array([90, 160]), 1e-3)


@pytest.mark.parametrize("x64", [False, True])
def test_dividing_by_a_norm_keeps_a_16_bit_dtype(x64):
    with jax.enable_x64(x64):
        x = jnp.array([3, 4], jnp.bfloat16)
        assert_equal(gx.tree.scale(10 / gx.tree.norm(x), x), 2 * x)


def test_integers_and_bools_do_not_wrap_or_round():
    small, flags = jnp.full(2, 100, jnp.int8), jnp.ones(3, bool)
    assert gx.tree.vdot(small, small) == 20_000
    assert gx.tree.vdot(flags, flags) == 3
    assert gx.tree.norm(jnp.array([60_000, 80_000])) == 100_000
    assert int(gx.tree.max([jnp.array([2**24 + 1])])) == 2**24 + 1
    assert gx.tree.bias_correction(jnp.array(3), 0.5, 1) == 6


def test_the_gradient_of_an_integer_is_skipped():
    params = {"w": jnp.array([3.0, 4.0]), "ids": jnp.arange(2)}
    grads = jax.grad(lambda p: (p["w"] ** 2).sum() / 2, allow_int=True)(params)
    assert gx.tree.norm(grads) == 5
    assert gx.tree.vdot(params, grads) == 25
    assert gx.tree.add(grads, gx.tree.scale(2.0, grads))["w"].tolist() == [9, 12]


@pytest.mark.parametrize("tree", [{}, [np.zeros((0, 2), np.float32), None]])
def test_reductions_of_nothing_are_their_neutral_values(tree):
    assert [gx.tree.norm(tree, order) for order in (1, 2, "inf")] == [0, 0, 0]
    assert gx.tree.sum(tree) == gx.tree.sum(tree, True) == gx.tree.vdot(tree, tree) == 0
    assert (gx.tree.max(tree), gx.tree.min(tree), gx.tree.size(tree)) == (-np.inf, np.inf, 0)
    assert gx.tree.allclose(tree, tree)


def test_a_nan_is_not_hidden():
    tree = [jnp.array([1.0, jnp.nan]), jnp.ones(2)]
    assert np.isnan([gx.tree.max(tree), gx.tree.norm(tree), gx.tree.norm(tree, "inf")]).all()


@pytest.mark.parametrize(
    "function",
    [
        gx.tree.norm,
        lambda x: gx.tree.norm(x.astype(jnp.bfloat16)),
        lambda x: gx.tree.norm(x * 1j, 1),
        lambda x: gx.tree.update_moment(x, x, 0.9, 0.5).sum(),
        lambda x: gx.tree.update_moment_per_elem_norm(x * 1j, x, 0.9, 1).sum(),
    ],
)
def test_gradients_are_finite_at_zero(function):
    assert np.isfinite(jax.jit(jax.grad(function))(jnp.zeros(2))).all()


def test_the_gradient_of_a_16_bit_norm_is_the_direction():
    assert_close(jax.grad(gx.tree.norm)(jnp.array([300, 400], jnp.float16)), np.r_[0.6, 0.8], 1e-3)


@pytest.mark.parametrize("order", [1, 3, 1.5, np.float32(2)])
def test_a_norm_moment_of_a_negative_number_is_positive(order):
    got = gx.tree.update_moment_per_elem_norm(jnp.array(-4.0), jnp.array(0.0), 0.5, order)
    assert got == pytest.approx(4**order / 2)


def test_bias_correction_before_the_first_step_is_finite():
    assert gx.tree.bias_correction(jnp.zeros(()), 0.9, 0) == 0


def test_a_none_update_gives_a_none_moment():
    assert gx.tree.update_moment([None], [jnp.ones(2)], 0.9, 1) == [None]
    assert gx.tree.add_scale([None], 2.0, [jnp.ones(2)]) == [None]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "div", "add_scale", "where", "vdot", "allclose", "moment"]
)
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": {"w": np.ones((2, 4))}}, r"'a/w'.*\(3, 4\).*\(2, 4\)"),
        ({"a": {"w": None}}, "'a/w'.*None"),
        ({"a": {"w": [1.0]}}, "'a/w'.*list"),
        ({"a": {"v": np.ones((3, 4))}}, "'a/w'.*'a/v'"),
    ],
)
def test_trees_that_disagree_raise_with_the_path(name, other, message):
    with pytest.raises(ValueError, match=message):
        ANY_DTYPE[name](gx.tree, {"a": {"w": np.ones((3, 4))}}, other)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gx.tree.add([1.0], [np.ones(3)], [np.ones(2)]), r"other_trees\[0\]"),
        (lambda: gx.tree.vdot([np.ones(3)], [np.ones(1)]), r"\(3,\).*\(1,\)"),
        (lambda: gx.tree.vdot([np.ones(3)], [1.0]), r"\(3,\).*\(\)"),
        (lambda: gx.tree.cast_like({"a": 1.0}, {"a": [np.ones(1)]}), "'a'"),
        (lambda: gx.tree.norm([], 3), "ord must"),
        (lambda: gx.tree.clip([], 1, 0), "min_value"),
        (lambda: gx.tree.update_moment([], [], 1.5, 1), "decay"),
        (lambda: gx.tree.bias_correction([], 1.0, 1), "decay"),
        (lambda: gx.tree.update_infinity_moment([], [], 0.9, -1), "eps"),
        (lambda: gx.tree.random_like(KEY, {"ids": np.arange(2)}), "'ids'"),
        (lambda: gx.tree.dtype({"a": 1.0, "b": 1}), "float32 at 'a', int32 at 'b'"),
        (lambda: gx.tree.dtype([np.float16(1), np.ones(1, jnp.bfloat16)], "lowest"), "lowest"),
        (lambda: gx.tree.dtype([], "widest"), "widest"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("handler", ["promote", "highest", "lowest"])
def test_mixed_dtypes_resolve_as_in_optax_on_shapes_alone(handler):
    tree = [np.ones(2, dtype) for dtype in (jnp.bfloat16, np.float32, np.int32)]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tree]
    assert gx.tree.dtype(shapes, handler) == optax.tree.dtype(tree, handler)
    assert gx.tree.size(shapes) == 6


def test_a_tree_filled_from_one_array_can_be_donated():
    value = jnp.float32(2)
    tree = gx.tree.full_like([value, value], value)
    assert jax.jit(lambda t: gx.tree.scale(2.0, t), donate_argnums=0)(tree) == [4, 4]
    assert value == 2


def test_explicit_shardings_are_kept():
    mesh = make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones((4, 4), jnp.bfloat16), P(None, "x"))

        @jax.jit
        def step(x):
            moment = gx.tree.update_moment(x, gx.tree.zeros_like(x), 0.5, 2)
            return gx.tree.bias_correction(moment, 0.5, 1), gx.tree.vdot(x, x), gx.tree.norm(x)

        moment, dot, norm = step(x)
    assert moment.sharding == x.sharding
    assert (float(dot), float(norm)) == (16, 4)
