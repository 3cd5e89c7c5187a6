import jax
import jax.numpy as jnp

from support.catalog import SCHEDULE, Case, by_rank, call, matrices

ADAM, MOMENTUM = call("adam", 0.1), call("sgd", 0.1, momentum=0.9)

CASES = [
    Case(call("identity")),
    Case(call("set_to_zero")),
    Case(call("scale", -0.1)),
    Case(call("scale_by_schedule", SCHEDULE)),
    Case(call("scale_by_learning_rate", 0.1)),
    Case(call("clip", 0.5)),
    Case(call("clip_by_global_norm", 1.0)),
    Case(call("clip_by_block_rms", 0.5)),
    Case(call("trace", 0.5, nesterov=True, accumulator_dtype=jnp.float32)),
    Case(call("ema", 0.9), bad={"decay": 1.0}),
    Case(call("add_noise", 0.1, 0.55, key=jax.random.key(3)), bad={"key": "three"}),
    Case(call("add_decayed_weights", SCHEDULE, matrices)),
    Case(call("scale_by_adam", eps_root=1e-3)),
    Case(call("scale_by_rms", initial_scale=0.5, bias_correction=True), bad={"decay": 1.0}),
    Case(call("scale_by_stddev", eps_in_sqrt=False)),
    Case(call("scale_by_factored_rms", min_dim_size_to_factor=2)),
    Case(call("scale_by_trust_ratio", min_norm=0.5, trust_coefficient=0.1, eps=0.1)),
    Case(call("scale_by_param_block_rms")),
    Case(call("scale_by_param_block_norm", 1.0)),
    Case(call("chain", call("clip_by_global_norm", 1.0), ADAM)),
    Case(call("named_chain", ("z", call("clip", 1.0)), ("a", MOMENTUM))),
    Case(call("masked", ADAM, matrices)),
    Case(call("partition", {"matrix": ADAM, "other": MOMENTUM, "unused": ADAM}, by_rank)),
    Case(call("parallel", ADAM, MOMENTUM, masks=[None, matrices]), own=True, bad={"masks": [None]}),
    Case(call("sgd", 0.1)),
    Case(call("sgd", SCHEDULE, momentum=0.9, nesterov=True), "momentum"),
    Case(call("noisy_sgd", 0.1, key=jax.random.key(1))),
    Case(call("lars", 1.0, weight_decay=0.1, trust_ratio_mask=matrices, trust_coefficient=0.05)),
    Case(call("adam", 0.1)),
    Case(call("adamw", SCHEDULE, mu_dtype=float, weight_decay=0.1, mask=matrices)),
    Case(call("nadam", 0.1)),
    Case(call("nadam", 0.1, track_age=True), "aged", own=True),
    Case(call("nadamw", 0.1)),
    Case(call("rmsprop", 0.05)),
    Case(call("rmsprop", 0.01, centered=True, momentum=0.5, bias_correction=True, eps=0.1), "all"),
    Case(call("adafactor")),
    Case(
        call("adafactor", SCHEDULE, 2, 0.8, -3, True, 1.0, 0.9, float, weight_decay_rate=0.01),
        "all",
    ),
]
