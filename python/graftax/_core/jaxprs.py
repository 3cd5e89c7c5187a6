"""Find what part of a traced function some of its results depend on."""

from collections.abc import Iterable
from typing import Any

from jax.extend.core import Jaxpr


def needed_by(jaxpr: Jaxpr, outputs: Iterable[Any]) -> tuple[list[Any], set[int]]:
    """The equations that compute `outputs`, and the `id` of every variable that they involve."""
    live, equations = set(map(id, outputs)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live.isdisjoint(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1], live
