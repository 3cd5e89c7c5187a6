"""Find where the results of a traced function come from."""

import itertools
from collections.abc import Iterable
from typing import Any

from jax.extend.core import Jaxpr
from jax.extend.core.primitives import jit_p, name_p


def labelled(jaxpr: Jaxpr, label: str) -> list[bool]:
    """Whether each result is an array just as `checkpoint_name` gave it that label."""
    found: set[int] = set()
    for equation in jaxpr.eqns:
        if equation.primitive is name_p and equation.params["name"] == label:
            found.update(map(id, equation.outvars))
        elif equation.primitive is jit_p:
            flags = labelled(equation.params["jaxpr"].jaxpr, label)
            found.update(map(id, itertools.compress(equation.outvars, flags)))
    return [id(result) in found for result in jaxpr.outvars]


def needed_by(jaxpr: Jaxpr, outputs: Iterable[Any]) -> tuple[list[Any], set[int]]:
    """The equations that compute `outputs`, and the `id` of every variable that they involve."""
    live, equations = set(map(id, outputs)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live.isdisjoint(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1], live


def bind(equation: Any, inputs: Iterable[Any]) -> list[Any]:
    """The results of an equation for other inputs."""
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]
