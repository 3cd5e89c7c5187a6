"""The cost of a step on many small leaves, with `packed`."""

import optax

import graftax
from harness import speedup
from step import clipped_adamw
from workloads import Stepper, blocks


def rows():
    params = blocks(300, width=32)
    theirs = Stepper(optax, clipped_adamw(optax), params)
    ours = Stepper(graftax, graftax.packed(clipped_adamw(graftax)), params)
    name = "packed(clip + adamw), 300 leaves of 32 to 4,096 elements"
    yield speedup(name, optax=theirs, graftax=ours, at_least=2, calls=10, rounds=15)
