"""AdamW against the memory limit, and how costs grow with ten times the size."""

import optax

import graftax
from harness import Row, duration, interleave, median_ratio, speedup
from step import clipped_adamw, lowering
from workloads import Stepper, blocks, layers


def memory_limit():
    """AdamW reads four arrays and writes three. `p += g` reads two and writes one."""
    params = layers(100, (480, 500))
    add = Stepper(graftax, graftax.identity(), params)
    steppers = [Stepper(lib, lib.adamw(1e-3), params) for lib in (optax, graftax)]
    adding, theirs, ours = interleave(add, *steppers, rounds=15, calls=3)
    limit = [seconds * 7 / 3 for seconds in adding]
    detail = f"optax {median_ratio(theirs, limit):.3g}x; the limit is {duration(limit)}"
    return Row("adamw, time over the memory limit", median_ratio(ours, limit), detail=detail)


def tenfold(what, small, large):
    steppers = (Stepper(graftax, clipped_adamw(graftax), params) for params in (small, large))
    before, after = interleave(*steppers, calls=3)
    detail = f"{duration(before)}, then {duration(after)}"
    return Row(f"clip + adamw, cost of 10x the {what}", median_ratio(after, before), detail=detail)


def rows():
    yield memory_limit()
    yield tenfold("elements", layers(100, (480, 50)), layers(100, (480, 500)))
    yield tenfold("leaves", layers(100, (480, 50)), layers(1000, (480, 50)))
    theirs, ours = (lowering(lib, blocks(1000, 8)) for lib in (optax, graftax))
    yield speedup("trace and lower, 1,000 leaves", optax=theirs, graftax=ours, at_least=3, rounds=3)
