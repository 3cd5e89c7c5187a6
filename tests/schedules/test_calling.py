"""What every schedule has in common: how it can be called, traced, compared and saved."""

import functools
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from graftax import schedules as s


def cycle(peak):
    return {"init_value": 0, "peak_value": peak, "warmup_steps": 2, "decay_steps": 6}


# Each is proportional to its argument.
MAKERS = {
    "linear": lambda v: s.linear_schedule(v, 0, 8, 1),
    "polynomial": lambda v: s.polynomial_schedule(v, 0, 0.5, 8),
    "warmup_constant": lambda v: s.warmup_constant_schedule(0, v, 4),
    "cosine": lambda v: s.cosine_decay_schedule(v, 8, exponent=0.25),
    "warmup_cosine": lambda v: s.warmup_cosine_decay_schedule(0, v, 2, 8, v / 4),
    "sgdr": lambda v: s.sgdr_schedule([cycle(v), cycle(v / 2)]),
    "exponential": lambda v: s.exponential_decay(v, 3, 0.5, 1, end_value=v / 4),
    "warmup_stairs": lambda v: s.warmup_exponential_decay_schedule(0, v, 2, 3, 0.5, 0, True),
    "piecewise": lambda v: s.piecewise_constant_schedule(v, {6: 0.0, 2: 0.5}),
    "interpolate": lambda v: s.piecewise_interpolate_schedule("cosine", v, {4: 2, 8: 0.1}),
    "linear_onecycle": lambda v: s.linear_onecycle_schedule(10, v),
    "cosine_onecycle": lambda v: s.cosine_onecycle_schedule(10, v),
    "join": lambda v: s.join_schedules([s.linear_schedule(0, v, 4), s.constant_schedule(v)], [5]),
}
every_schedule = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
STEPS = np.arange(14, dtype=np.int32)


def assert_close(actual, expected, rtol=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-12)


@pytest.mark.sample("warmup_cosine", "piecewise")
@every_schedule
def test_every_way_of_calling_gives_the_same_values(make):
    schedule = make(2.0)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        expected = schedule(STEPS)
        assert_close([schedule(int(step)) for step in STEPS], expected)
        assert_close(jax.jit(jax.vmap(schedule))(STEPS), expected)


@pytest.mark.sample("False-uint8", "True-int64")
@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int64", "bfloat16", "float32"])
@pytest.mark.parametrize("x64", [False, True])
def test_steps_may_have_any_dtype(dtype, x64):
    schedule = MAKERS["warmup_stairs"](2.0)
    expected = [0, 1, *np.repeat([2, 1, 0.5, 0.25], 3)]
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        assert_close(schedule(STEPS.astype(jnp.dtype(dtype))), expected)


@pytest.mark.sample("warmup_cosine", "piecewise")
@every_schedule
def test_values_may_be_traced_and_have_finite_gradients(make):
    def total(value, steps):
        return make(value)(steps).sum()

    with jax.numpy_dtype_promotion("strict"):
        by_value, by_step = jax.jit(jax.grad(total, (0, 1)))(2.0, STEPS.astype(np.float32))
    assert_close(by_value, make(1.0)(STEPS).sum())
    assert np.isfinite(by_step).all()


@pytest.mark.sample("warmup_cosine", "piecewise")
@every_schedule
def test_the_last_value_holds_to_the_end_of_int32(make):
    schedule = make(2.0)
    assert_close(schedule(2**31 - 1), schedule(1000))


@every_schedule
def test_equal_arguments_give_equal_schedules(make):
    assert make(2.0) == make(2.0) != make(3.0)
    assert hash(make(2.0)) == hash(make(2.0))
    restored = pickle.loads(pickle.dumps(make(2.0)))
    assert restored == make(2.0)
    assert restored(3) == make(2.0)(3)


def test_a_schedule_prints_as_its_call():
    assert repr(MAKERS["join"](2.0)) == (
        "join_schedules(schedules=[linear_schedule(init_value=0, end_value=2.0, "
        "transition_steps=4), constant_schedule(value=2.0)], boundaries=[5])"
    )


def test_slope_with_respect_to_a_fractional_step():
    assert_close(jax.grad(s.linear_schedule(0, 2, 8))(2.5), 0.25)


def test_scales_and_rates_may_be_traced():
    assert_close(jax.grad(lambda x: s.piecewise_constant_schedule(2, {1: x, 2: 3})(5))(0.0), 6)
    assert_close(jax.grad(lambda x: s.exponential_decay(2, 1, x)(3))(0.5), 1.5)


def test_a_vector_of_values_gives_a_vector():
    assert_close(s.warmup_cosine_decay_schedule(0, jnp.array([1.0, 2.0]), 2, 8)(5), [0.5, 1])


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_value_keeps_the_dtype_of_what_it_multiplies(x64, dtype):
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        rates = s.linear_schedule(np.float64(1), 0, 20)(STEPS)
        assert (rates * jnp.ones(14, dtype)).dtype == dtype


def test_an_int32_step_gives_float64_precision_under_x64():
    with jax.enable_x64():
        assert_close(s.linear_schedule(0, 1, 7)(jnp.int32(3)), 3 / 7, rtol=1e-15)


def test_a_call_is_one_program_that_schedules_of_one_form_share():
    first, second = (
        jax.make_jaxpr(s.sgdr_schedule([cycle(peak), cycle(1.0)]))(3) for peak in (2, 0.5)
    )
    assert len(first.eqns) == 1
    assert first.eqns[0].params["jaxpr"] is second.eqns[0].params["jaxpr"]


def test_joined_integers_stay_integers():
    window = s.join_schedules([s.constant_schedule(1), s.constant_schedule(4)], [2])
    assert window(STEPS).dtype == np.int32
    assert [window(step) for step in (1, 2, 2**40)] == [1, 4, 4]


def test_join_gives_a_python_function_python_steps():
    joined = s.join_schedules([s.constant_schedule(1.0), lambda step: math.exp(-step)], [3])
    assert_close([joined(2), joined(5)], [1, math.exp(-2)])


def test_join_calls_a_wrapper_and_not_what_it_wraps():
    ramp = s.linear_schedule(0, 1, 4)
    doubled = functools.wraps(ramp)(lambda step: 2 * ramp(step))
    assert s.join_schedules([ramp, doubled], [4])(6) == 1


def test_join_takes_traced_boundaries():
    ramp = s.linear_schedule(0, 1, 4)
    at_five = jax.vmap(lambda boundary: s.join_schedules([ramp, ramp], [boundary])(5))
    assert_close(at_five(jnp.array([3, 5, 6])), [0.5, 0, 1])
