"""What optax lacks. Other tests pin their numbers."""

from support.catalog import SCHEDULE, Case, call, matrices

ADAMW = call("adamw", SCHEDULE, mask=matrices)
HOST_CARRY = {
    "is_differentiable": "JAX cannot transpose a scan that carries an array in host memory. "
    "tests/combinators/test_offloaded.py differentiates steps that are written out"
}

CASES = [
    Case(call("store_state", ADAMW, "int8"), "int8", own=True, bad={"dtype": "int4"}),
    Case(call("store_state", ADAMW, "bfloat16"), "bfloat16", own=True),
    Case(call("store_state", ADAMW, "float32"), "float32", own=True),
    Case(call("lazy", ADAMW, matrices), own=True),
    Case(call("offloaded", ADAMW), own=True, exempt=HOST_CARRY),
    Case(call("scale_by_age", SCHEDULE), own=True),
    Case(call("compensated", ADAMW), own=True),
    Case(call("contrib.scale_by_shampoo", matrix_eps=1e-2, graft=None), own=True),
    Case(
        call("contrib.shampoo", 0.1, matrix_eps=1e-2, precondition_every=2, track_age=True),
        own=True,
        bad={"graft": "lion"},
    ),
    Case(call("contrib.scale_by_soap", max_precondition_dim=3), own=True),
    Case(call("contrib.soap", 0.1, precondition_every=2, weight_decay=0.1), own=True),
]
