"""Steps on 537M parameters, enough to keep an accelerator's memory busy. They need 32 GB."""

import optax

import graftax
from harness import speedup
from step import clipped_adamw
from storage import offloaded_rows, stored_rows
from workloads import Stepper, layers
from wrappers import accumulated, guarded

STEPS = {
    "adamw": lambda lib: lib.adamw(1e-3),
    "clip + adamw": clipped_adamw,
    "MultiSteps(adamw, 4)": accumulated,
    "apply_if_finite(adamw)": guarded,
    "adafactor": lambda lib: lib.adafactor(1e-3),
    "lamb": lambda lib: lib.lamb(1e-3),
}


def compared(name, build, params):
    theirs, ours = (Stepper(lib, build(lib), params) for lib in (optax, graftax))
    # Four calls are one window of MultiSteps.
    row = speedup(name, optax=theirs, graftax=ours, calls=4, rounds=15)
    return row.noting(f"temporaries {theirs.temporaries():.0f}% and {ours.temporaries():.0f}%")


def rows():
    params = layers(32, (4096, 4096))
    for name, build in STEPS.items():
        yield compared(f"{name}, 537M parameters", build, params)
    yield from stored_rows("537M parameters", params)
    yield from offloaded_rows("537M parameters", params)
