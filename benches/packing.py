"""The cost of a step on many small leaves, with `packed`."""

import optax

import graftax
from harness import speedup
from step import clipped_adamw
from workloads import Stepper, blocks


def rows():
    for width in 32, 8:
        params = blocks(300, width)
        theirs = Stepper(optax, clipped_adamw(optax), params)
        ours = Stepper(graftax, graftax.packed(clipped_adamw(graftax)), params)
        name = f"packed(clip + adamw), 300 leaves of {width} to {4 * width**2:,} elements"
        row = speedup(name, optax=theirs, graftax=ours, at_least=2, calls=10, rounds=45)
        yield row.noting(f"temporaries {theirs.temporaries():.0f}% and {ours.temporaries():.0f}%")
