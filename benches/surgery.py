"""Carrying a large state over to a model with one more parameter, and planning from shapes."""

import gc
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

import graftax as gx
from harness import Row, duration, interleave, median_ratio, speedup
from workloads import size_in_bytes


def layers(leaves):
    """So many small parameters, each its own array."""
    arrays = iter(jax.device_put([np.ones(4, np.float32) for _ in range(leaves)]))
    return {
        f"layer_{i}": {name: next(arrays) for name in ("bias", "kernel")}
        for i in range(leaves // 2)
    }


def job(library, params, mu, nu):
    """The arguments of `migrate`, for a clipped AdamW whose model gains one parameter."""
    tx = library.chain(library.clip_by_global_norm(1.0), library.adamw(1e-3))
    # `init` on all the parameters would take most of the run.
    clip, (adam, *others) = tx.init({})
    state = clip, (adam._replace(count=jnp.int32(5), mu=mu, nu=nu), *others)
    return tx, state, params, params | {"added": jnp.ones((64, 64))}


def copy_by_path(tx, state, old_params, new_params):
    """What optax's users write: start again, then put back each leaf whose path is still there."""
    old = dict(jax.tree.leaves_with_path(state))
    return jax.tree.map_with_path(old.get, tx.init(new_params))


def waiting(migrate, arguments):
    def run():
        # Only the new parameter's arrays are computed, and waiting for all would walk the state.
        adam = migrate(*arguments)[1][0]
        return jax.block_until_ready([adam.mu.get("added"), adam.nu.get("added")])

    return run


def rebuilt(state):
    leaves, structure = jax.tree.flatten(state)
    structure.unflatten(leaves)


def allocated(run):
    """The bytes of the buffers that `run()` returns or leaves alive, and that were not there."""
    gc.collect()
    before = jax.live_arrays()
    known = {array.unsafe_buffer_pointer() for array in before}
    result = run()
    buffers = {array.unsafe_buffer_pointer(): array.nbytes for array in jax.live_arrays()}
    del result, before
    return sum(size for pointer, size in buffers.items() if pointer not in known)


def adding_one_parameter():
    trees = [layers(10_000) for _ in range(3)]
    theirs, ours = job(optax, *trees), job(gx, *trees)
    yield speedup(
        "Add one parameter to 10,000",
        optax=waiting(copy_by_path, theirs),
        graftax=waiting(gx.migrate, ours),
        at_least=3,
        rounds=3,
    )
    rebuilding = interleave(waiting(gx.migrate, ours), lambda: rebuilt(ours[1]), rounds=15)
    yield Row(
        "The same, over flattening and rebuilding the state",
        median_ratio(*rebuilding),
        detail=", ".join(map(duration, rebuilding)),
        at_most=10,
    )
    yield renaming(*ours[:3])
    slots = 2 * size_in_bytes(ours[-1]["added"])
    new = allocated(lambda: gx.migrate(*ours))
    detail = f"{new:,} bytes; its two moments take {slots:,}"
    yield Row("New buffers over the new parameter's slots", new / slots, detail=detail, at_most=1)

    # A million arrays of state. They are one array many times over, which costs planning the same.
    tree = {f"layer_{i}": trees[0]["layer_0"] for i in range(250_000)}
    large = job(gx, tree, tree, tree)
    # What it needs was compiled above.
    contenders = waiting(gx.migrate, large), waiting(gx.migrate, ours)
    slow, fast = interleave(*contenders, rounds=3, warm_up=False)
    yield Row(
        "`migrate`'s time per array, 1,000,000 over 20,000",
        median_ratio(slow, fast) / 50,
        detail=f"{duration(slow)}, {duration(fast)}",
        at_most=1.5,
    )


def renaming(tx, state, params):
    names = {name: name.replace("layer", "block") for name in params if name.endswith(("0", "5"))}
    renamed = {names.get(name, name): layer for name, layer in params.items()}
    each = [gx.surgery.Rename(*pair) for pair in names.items()]
    pattern = gx.surgery.Rename("layer_*{0,5}", "block_*{0,5}")
    runs = (waiting(gx.migrate, (tx, state, params, renamed, *e)) for e in (each, [pattern]))
    times = interleave(*runs)
    detail = ", ".join(map(duration, times))
    return Row("1,000 `Rename`s over one pattern", median_ratio(*times), detail=detail, at_most=2)


def transformer(vocabulary, depth, width=8192, hidden=28672, shared=1024):
    """The shapes of a decoder with grouped-query attention and gated MLPs."""
    block = {
        **dict.fromkeys(["query", "out"], (width, width)),
        **dict.fromkeys(["key", "value"], (width, shared)),
        **dict.fromkeys(["gate", "up"], (width, hidden)),
        **dict.fromkeys(["attention_norm", "mlp_norm"], (width,)),
        "down": (hidden, width),
    }
    shapes = {f"layer_{i}": block for i in range(depth)}
    shapes |= {"embed": (vocabulary, width), "head": (width, vocabulary), "norm": (width,)}
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def planning_from_shapes():
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(1e-3, track_age=True))
    old, new = transformer(128_256, 80), transformer(128_512, 81)
    state = jax.eval_shape(tx.init, old)

    def plan():
        return gx.plan_migration(tx, state, old, new, gx.surgery.Resize("{embed,head}"))

    # Measured first, so that an array in a cache counts too.
    new_bytes = allocated(plan)
    (seconds,) = interleave(plan, rounds=3)
    billions = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(old)) / 1e9
    yield Row(
        "Arrays held after planning for 70B parameters, from shapes",
        new_bytes,
        unit=" bytes",
        detail=f"{billions:.1f}B parameters, planned in {duration(seconds)}",
        at_most=0,
    )


def fuse_and_scan(params):
    def fused(layer):
        rest = {name: x for name, x in layer.items() if name not in ("query", "key", "value")}
        return rest | {"qkv": jnp.concatenate([layer["query"], layer["key"], layer["value"]], 1)}

    rest = {name: x for name, x in params.items() if not name.startswith("layer_")}
    layers = [fused(params[f"layer_{i}"]) for i in range(len(params) - len(rest))]
    return rest | {"layers": jax.tree.map(lambda *xs: jnp.stack(xs), *layers)}


def planning_a_function():
    tx, old = gx.adamw(1e-3, track_age=True), transformer(128_256, 80)
    state, new = jax.eval_shape(tx.init, old), jax.eval_shape(fuse_and_scan, old)
    (seconds,) = interleave(
        lambda: str(gx.plan_migration(tx, state, old, new, fuse_and_scan)), rounds=3, warm_up=False
    )
    work = "Planning and printing a 70B model's fuse-and-scan, slowest of 3"
    yield Row(work, max(seconds), unit=" s", at_most=2)


def rows():
    yield from planning_a_function()
    yield from planning_from_shapes()
    yield from adding_one_parameter()
