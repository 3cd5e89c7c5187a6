"""The cost of a step that is only sometimes applied."""

from step import compiled
from workloads import layers


def accumulated(lib):
    return lib.MultiSteps(lib.adamw(1e-3), 4)


def guarded(lib):
    return lib.apply_if_finite(lib.adamw(1e-3), 3)


def rows():
    large = layers(100, (480, 500))
    yield from compiled(
        "MultiSteps(adamw, 4), mean of a window", accumulated, large, 3, 10, calls=4
    )
    yield from compiled("apply_if_finite(adamw)", guarded, large, 1.3, 10)
