"""Several devices, for the tests that need them. A CPU always has four; a GPU may be alone."""

import math

import jax
import pytest


def devices(count):
    """The first `count` devices of the default backend. If it has fewer, skip the test."""
    if jax.device_count() < count:
        reason = f"needs {count} {jax.default_backend()} devices; run with JAX_PLATFORMS=cpu"
        pytest.skip(reason, allow_module_level=True)
    return jax.devices()[:count]


def make_mesh(shape, names, axis_types):
    return jax.make_mesh(shape, names, axis_types, devices=devices(math.prod(shape)))
