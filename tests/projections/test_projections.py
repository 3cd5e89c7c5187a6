import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from graftax import projections
from support.compare import assert_close

NORMAL = np.array([1, -2, 0.5, 0, 3, -1], np.float32)
JITTER = np.random.default_rng(0).normal(size=6).astype(np.float32) / 100
points = arrays(np.float32, 6, elements=st.integers(-256, 256).map(lambda n: n / 64))
scales = st.floats(0.125, 8, width=32)


def split(vector):
    return {"b": vector[0], "w": (vector[1:5].reshape(2, 2), vector[5:], vector[:0], None)}


def join(tree):
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def _scaled(f, x, scale):
    return f(split(x), scale)


def _plane(f, x, scale):
    return f(split(x), split(NORMAL.astype(x.dtype)), scale)


def _box(f, x, scale):
    return f(split(x), split(-jnp.abs(NORMAL).astype(x.dtype)), split(jnp.full_like(x, scale)))


CALLS = {
    "non_negative": lambda f, x, scale: f(split(x)),
    "box": _box,
    "hypercube": lambda f, x, scale: f(x, scale),
    **dict.fromkeys(["simplex", "l1_ball", "l1_sphere"], _scaled),
    **dict.fromkeys(["l2_ball", "l2_sphere", "linf_ball"], _scaled),
    "vector": lambda f, x, scale: f(split(x), split(NORMAL.astype(x.dtype) + scale)),
    "hyperplane": _plane,
    "halfspace": _plane,
}
every_projection = pytest.mark.parametrize("name", CALLS)


def call(name, x, scale, library=projections):
    return CALLS[name](getattr(library, f"projection_{name}"), x, scale)


@functools.cache
def with_jacobians(name, library=projections):
    def project(x, scale):
        return join(call(name, x, scale, library))

    return jax.jit(lambda *a: (project(*a), jax.jacrev(project, (0, 1))(*a)))


def project(name, x, scale=1.0):
    return np.asarray(with_jacobians(name)(np.asarray(x, np.float32), scale)[0], float)


onto_line = jax.jit(projections.projection_vector)


def test_every_projection_is_tested():
    assert {f"projection_{name}" for name in CALLS} == set(projections.__all__)


@pytest.mark.sample("simplex")
@every_projection
@settings(max_examples=25)
@given(x=points, scale=scales)
def test_values_and_jacobians_agree_with_optax(name, x, scale):
    # The jitter keeps points off the boundaries, where the Jacobian jumps.
    ours, theirs = (with_jacobians(name), with_jacobians(name, optax.projections))
    assert_close(ours(x + JITTER, scale), theirs(x + JITTER, scale), atol=2e-6)


# For each convex set: how far a point is outside, and the largest <direction, q> of its points q.
SETS = {
    "simplex": (lambda p, s: max(abs(p.sum() - s), -p.min()), lambda d, s: s * d.max()),
    "l1_ball": (lambda p, s: abs(p).sum() - s, lambda d, s: s * abs(d).max()),
    "l2_ball": (lambda p, s: np.linalg.norm(p) - s, lambda d, s: s * np.linalg.norm(d)),
    "linf_ball": (lambda p, s: abs(p).max() - s, lambda d, s: s * abs(d).sum()),
    "hypercube": (lambda p, s: max(p.max() - s, -p.min()), lambda d, s: s * d[d > 0].sum()),
}


@pytest.mark.sample("simplex", "l1_ball")
@pytest.mark.parametrize("name", SETS)
@given(x=points, scale=scales | st.just(0.0))
def test_the_result_is_in_the_set_and_no_point_of_the_set_is_nearer(name, x, scale):
    excess, support = SETS[name]
    p = project(name, x, scale)
    assert excess(p, scale) < 1e-5
    assert support(x - p, scale) - (x - p) @ p < 1e-4


@pytest.mark.full
@given(x=points, scale=scales)
def test_spheres_are_reached_by_the_shortest_way(x, scale):
    p = project("l2_sphere", x, scale)
    assert np.linalg.norm(p) == pytest.approx(scale, rel=1e-5)
    assert np.linalg.norm(p - x) == pytest.approx(abs(np.linalg.norm(x) - scale), abs=1e-5)
    p, gap = project("l1_sphere", x, scale), scale - abs(x).sum()
    assert abs(p).sum() == pytest.approx(scale, rel=1e-5)
    shortest = gap / np.sqrt(6) if gap > 0 else np.linalg.norm(project("l1_ball", x, scale) - x)
    assert np.linalg.norm(p - x) == pytest.approx(shortest, abs=1e-5)


@pytest.mark.full
@given(x=points, b=scales)
def test_planes_are_reached_along_their_normal(x, b):
    p = project("hyperplane", x, b)
    assert NORMAL @ p == pytest.approx(b, abs=1e-4)
    assert_close(onto_line(x - p, NORMAL), x - p, atol=1e-5)
    assert_close(project("halfspace", x, b), x if NORMAL @ x <= b else p, atol=1e-6)


@pytest.mark.sample("*-simplex", "*-l2_ball")
@every_projection
@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_the_origin_and_a_scale_of_zero_give_finite_values_and_jacobians(name, scale):
    for x in 0 * NORMAL, NORMAL:
        assert np.isfinite(join(with_jacobians(name)(x, scale))).all()


@pytest.mark.parametrize("name", ["l1_ball", "l2_ball", "linf_ball", "halfspace"])
def test_an_infinite_bound_changes_nothing(name):
    value, (jacobian, _) = with_jacobians(name)(NORMAL, np.inf)
    assert_close((value, jacobian), (NORMAL, np.eye(6)), rtol=0)


@every_projection
def test_a_nan_is_not_hidden(name):
    assert np.isnan(project(name, [np.nan, 1, 2, 3, 4, 5])).any()


def test_extreme_sizes_keep_their_digits():
    assert_close(project("simplex", [1e7, 1e7, -np.inf, 0, 0, 0]), np.array([0.5, 0.5, 0, 0, 0, 0]))
    for size in 1e-30, 1e30:
        assert_close(project("l2_sphere", NORMAL * size), project("l2_sphere", NORMAL))
        assert_close(onto_line(JITTER, NORMAL * size), onto_line(JITTER, NORMAL))
    assert_close(project("l2_ball", NORMAL * 1e30), project("l2_sphere", NORMAL))


@every_projection
def test_16_bit_trees_keep_their_dtype_without_implicit_promotion(name, strict_promotion):
    result = jax.eval_shape(lambda x: call(name, x, 2.0), NORMAL.astype(jnp.bfloat16))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(result)} == {"bfloat16"}


@pytest.mark.parametrize(("name", "want"), [("l2_ball", 1 / 32), ("simplex", 1 / 1024)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_sums_neither_stall_nor_overflow(name, want, dtype):
    got = jax.jit(getattr(projections, f"projection_{name}"))(np.full(1024, 300, dtype))
    assert set(got.tolist()) == {want}


def test_a_normal_of_zero_spans_only_the_origin_and_constrains_nothing():
    def run(a):
        return projections.projection_vector(NORMAL, a), projections.projection_hyperplane(
            NORMAL, a, 0
        )

    values, jacobians = jax.jit(lambda a: (run(a), jax.jacrev(run)(a)))(0 * NORMAL)
    assert_close(values, (0 * NORMAL, NORMAL))
    assert np.isfinite(join(jacobians)).all()


def test_a_complex_residual_is_orthogonal_to_the_line():
    x, a = np.array([1 + 1j, 2]), np.array([1j, 1])
    assert abs(np.vdot(a, x - onto_line(x, a))) < 1e-6


@pytest.mark.parametrize("name", ["l1_ball", "l2_ball"])
def test_complex_entries_keep_their_phase(name):
    got = jax.jit(getattr(projections, f"projection_{name}"))(np.array([3 + 4j, 0]))
    assert_close(got, np.array([0.6 + 0.8j, 0]))


def test_an_empty_tree_stays_empty():
    for name in "simplex", "l1_ball", "l2_ball", "l2_sphere", "linf_ball", "hypercube":
        assert getattr(projections, f"projection_{name}")({"a": None}) == {"a": None}
    assert projections.projection_hyperplane({}, {}, 1.0) == {}


def test_one_bound_serves_a_whole_tree_and_none_is_no_bound():
    tree = {"a": -3.0, "b": 3.0}
    assert projections.projection_box(tree, -1.0, None) == {"a": -1, "b": 3}
    assert projections.projection_box(tree, {"a": None, "b": 0.0}, 2.0) == {"a": -3, "b": 2}
    assert projections.projection_hypercube(tree) == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("simplex", [-1], "scale must be finite and at least 0"),
        ("l2_ball", [-1], "scale must be at least 0"),
        ("l1_ball", [NORMAL], "one number.*vmap"),
        ("linf_ball", [-1], "empty at 'w'"),
        ("box", [2, 1], "empty at 'w'"),
        ("box", [NORMAL[:, None], None], r"at 'w'.*\(6,\) but lower has shape \(6, 1\)"),
        ("box", [0, {"v": 1}], "upper differs .* at 'v', 'w'"),
        ("vector", [{"w": NORMAL[:1]}], r"at 'w', x has shape \(6,\) but a has shape \(1,\)"),
        ("halfspace", [{"w": NORMAL}, NORMAL], "b must be one number"),
    ],
)
def test_a_mistake_is_named_under_jit_too(name, arguments, message):
    function = getattr(projections, f"projection_{name}")
    with pytest.raises(ValueError, match=f"^projection_{name}: .*{message}"):
        jax.eval_shape(lambda tree: function(tree, *arguments), {"w": NORMAL})
