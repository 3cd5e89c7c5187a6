import jax
import jax.numpy as jnp

from support.catalog import CORRECTED, SCHEDULE, Case, call, matrices

ADAM = {"b1": 0.8, "b2": 0.95, "eps": 1e-3}
ROOT = {**ADAM, "eps_root": 1e-2}
# Halving is exact. With another decay, optax rounds a float32 slot's share in a float64 run.
SINGLE = {"b1": 0.5, "mu_dtype": jnp.float32}
DECAY = {"weight_decay": 0.1, "mask": matrices}


def with_value(loss, params):
    value, grads = jax.value_and_grad(loss, allow_int=True)(params)
    return grads, {"value": value}


def without_scalars(lib, params):
    """optax fails on a scalar leaf, or gives it an update of another shape."""
    return jax.tree.map(jnp.atleast_1d, params)


CASES = [
    Case(call("adabelief", 0.05, weight_decay=0.1, weight_decay_mask=matrices)),
    Case(call("scale_by_belief", **ROOT, nesterov=True)),
    Case(call("adadelta", SCHEDULE, 0.8, 0.1, 0.1, matrices)),
    Case(call("scale_by_adadelta")),
    Case(call("adagrad", 0.3, 0.5, 0.01)),
    Case(call("scale_by_rss", 0.0)),
    Case(call("adamax", 0.1)),
    Case(call("adamaxw", SCHEDULE, **ADAM, **DECAY)),
    Case(call("scale_by_adamax", b2=1.0)),
    # optax mistakes b2 for 1 - b2.
    Case(call("adan", 0.1, **ROOT | {"b2": 0.5}, b3=0.9, **DECAY)),
    Case(call("scale_by_adan", b2=0.5)),
    Case(call("amsgrad", 0.1, **ROOT | SINGLE, bias_correction_mu=False)),
    Case(call("scale_by_amsgrad", bias_correction_nu=False)),
    Case(call("fromage", 0.05, 0.5)),
    Case(call("lamb", 0.05, **ROOT, **DECAY)),
    Case(call("lion", 0.05, 0.8, 0.5, jnp.float32, **DECAY)),
    Case(call("scale_by_lion", mode="smooth", smooth_beta=0.5), bad={"mode": "soft"}),
    Case(call("novograd", 0.05, **ROOT, weight_decay=0.1)),
    Case(call("scale_by_novograd", mu_dtype=float)),
    Case(call("optimistic_adam", 0.05, 0.02, **ROOT | SINGLE, nesterov=False)),
    Case(call("optimistic_adam_v2", SCHEDULE, alpha=0.8, beta=0.3, **ADAM)),
    Case(call("optimistic_adam_v2", 0.05, track_age=True), "aged", own=True),
    Case(call("optimistic_gradient_descent", 0.1, 0.8, 0.3)),
    Case(call("scale_by_optimistic_gradient", -0.1, -0.05)),
    Case(call("polyak_sgd", 0.25, 1.5, 0.1, 0.01, "sps+"), feed=with_value),
    Case(call("scale_by_polyak", max_learning_rate=0.3), feed=with_value, bad={"variant": "sp"}),
    Case(call("radam", 0.1, b1=0.8, b2=0.9, eps=1e-3, eps_root=1e-2, threshold=4.5, nesterov=True)),
    Case(call("scale_by_radam", b2=0.98)),
    Case(call("rprop", 0.05, 0.4, 1.3, 0.01, 0.1), exempt=CORRECTED),
    Case(call("scale_by_rprop", 0.01), bad={"min_step_size": 60.0}, exempt=CORRECTED),
    Case(call("sign_sgd", 0.05)),
    Case(call("signum", SCHEDULE, 0.5, jnp.float32)),
    Case(call("scale_by_sign")),
    Case(call("sm3", 0.3, 0.8, 0.01), prepare=without_scalars),
    Case(call("scale_by_sm3", b2=0.9), prepare=without_scalars),
    Case(call("yogi", 0.1, **ADAM)),
    Case(call("scale_by_yogi", eps_root=1e-2, initial_accumulator_value=0.5)),
    Case(
        call("scale_by_distance_over_gradients", 0.05, 0.01, jnp.float32, -0.5),
        prepare=without_scalars,
    ),
    Case(call("centralize")),
    Case(call("normalize_by_update_norm", -0.1, 0.01)),
    Case(call("adaptive_grad_clip", 0.5, 0.1)),
    Case(call("keep_params_nonnegative")),
    Case(call("zero_nans")),
    Case(call("apply_every", 3)),
]
