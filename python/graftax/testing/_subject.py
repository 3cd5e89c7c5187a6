"""A transformation on a small problem that fits any tree."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graftax._core.kernel.apply import apply_updates
from graftax._core.numerics import abs_sq, is_inexact, is_trainable, widen
from graftax._core.types import OptState, Params, PyTree, Updates

Loss = Callable[[PyTree], Array]
Feed = Callable[[Loss, Params], tuple[Updates, dict[str, Any]]]


def small_params(dtype: Any = np.float32, rows: int = 3) -> dict[str, Any]:
    """A matrix, a vector and a scalar, the same at every call."""
    draw = np.random.default_rng(0).normal
    values = {"dense": {"kernel": draw(size=(rows, 4)), "bias": draw(size=4)}, "gain": draw()}
    return dict(jax.tree.map(lambda x: jnp.asarray(np.asarray(x, dtype)), values))


def bowl(params: PyTree, step: Any = 0, weight: Any = 1.0) -> Array:
    """A quadratic loss whose minimum moves with the step, as a minibatch's would."""
    total = jnp.zeros((), jnp.float32)
    for i, leaf in enumerate(filter(is_trainable, jax.tree.leaves(params))):
        x = widen(leaf).ravel()
        phase = np.arange(i + 1, i + 1 + x.size, dtype=np.float32) ** 2
        curvature = (1.5 + np.cos(phase)).astype(x.dtype)
        shift = jnp.sin(phase * jnp.asarray(step + 1, jnp.float32))
        term = jnp.sum(curvature * abs_sq(x - (np.sin(phase) + shift / 4).astype(x.dtype))).real
        total = total.astype(term.dtype) + term / 2 if term.itemsize > 4 else total + term / 2
    return total * jnp.asarray(weight, total.dtype)


def gradients(loss: Loss, params: Params) -> tuple[Updates, dict[str, Any]]:
    """The usual feed: the gradient, and no extra arguments."""
    return jax.grad(loss, allow_int=True)(params), {}


@dataclasses.dataclass(frozen=True)
class Subject:
    """A transformation, and how to call it.

    Attributes:
        tx: The transformation.
        feed: Gives the gradients and the extra arguments, from a loss and the parameters.
        prepare: Turns a plain tree into what the transformation takes as parameters.
    """

    tx: Any
    feed: Feed = gradients
    prepare: Callable[[PyTree], Params] = lambda tree: tree

    def params(self, dtype: Any = np.float32, rows: int = 3) -> Params:
        """The parameters of the small problem."""
        return self.prepare(small_params(dtype, rows))

    def update(
        self, params: Params, state: OptState, step: Any = 0, weight: Any = 1.0, dtype: Any = None
    ) -> tuple[Updates, OptState]:
        """One update on the loss times `weight`, with gradients in `dtype` if that is given."""
        grads, extra = self.feed(functools.partial(bowl, step=step, weight=weight), params)
        if dtype is not None:
            grads = jax.tree.map(lambda g: g.astype(dtype) if is_inexact(g.dtype) else g, grads)
        updates, state = self.tx.update(grads, state, params, **extra)
        return updates, state

    def train(
        self, params: Params, steps: int, weight: Any = 1.0, state: OptState = None
    ) -> tuple[Params, OptState, Updates]:
        """Train in a `scan`. Return the parameters, the state and every step's updates."""

        def body(carry: tuple[Params, OptState], step: Array) -> tuple[Any, Updates]:
            updates, state = self.update(*carry, step, weight)
            return (apply_updates(carry[0], updates), state), updates

        first = params, self.tx.init(params) if state is None else state
        (params, state), updates = jax.lax.scan(body, first, jnp.arange(steps))
        return params, state, updates
