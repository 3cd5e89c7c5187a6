"""The cost of a step of clip_by_global_norm and adamw: compiled, traced and un-jitted."""

import jax
import optax

import graftax
from harness import Row, speedup
from workloads import Stepper, blocks, layers, step_function


def clipped_adamw(lib, inject=False):
    adamw = lib.inject_hyperparams(lib.adamw) if inject else lib.adamw
    return lib.chain(lib.clip_by_global_norm(1.0), adamw(1e-3))


def compiled(name, build, params, at_least, temporaries=None, calls=3):
    theirs, ours = (Stepper(lib, build(lib), params) for lib in (optax, graftax))
    yield speedup(name, optax=theirs, graftax=ours, at_least=at_least, calls=calls, rounds=15)
    if temporaries is not None:
        detail = f"optax {theirs.temporaries():.3g}%"
        yield Row(f"{name}: temporaries", ours.temporaries(), "%", detail, at_most=temporaries)


def lowering(lib, params):
    state = jax.eval_shape(clipped_adamw(lib).init, params)

    def lower():
        # As in a new process: nothing has been traced yet.
        jax.clear_caches()
        jax.jit(step_function(lib, clipped_adamw(lib))).lower(params, state, params)

    return lower


def eager(lib, params):
    tx = clipped_adamw(lib)
    state = tx.init(params)
    return lambda: jax.block_until_ready(tx.update(params, state, params))


def rows():
    large = layers(100, (480, 500))
    yield from compiled("clip + adamw, 24M parameters", clipped_adamw, large, 1.8, 1)
    yield from compiled("the same, injected", lambda lib: clipped_adamw(lib, True), large, 1.8, 1)
    small = blocks(300)
    theirs, ours = (lowering(lib, small) for lib in (optax, graftax))
    yield speedup("trace and lower, 300 leaves", optax=theirs, graftax=ours, at_least=2, rounds=5)
    theirs, ours = (eager(lib, small) for lib in (optax, graftax))
    yield speedup("un-jitted update, 300 leaves", optax=theirs, graftax=ours, at_least=3)
