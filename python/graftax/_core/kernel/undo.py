"""Take a step that may turn out to be void, without a second copy of the state.

Choosing between the old and the new state after the step would keep both alive: the updates need
the new moments, and the choice needs the old. Choosing where each array is computed, and going on
from the one chosen, lets XLA overwrite the old. The numbers differ only in a void step, whose
results are discarded.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Literal
from jax.extend.core.primitives import jit_p

from graftax._core.kernel.control import Step, choose, is_traced, like_state, step_if, zero_unless
from graftax._core.types import OptState, Updates


def step_unless_void(
    valid: Any, step: Step, updates: Updates, state: OptState
) -> tuple[Updates, OptState]:
    """`step(updates, state)` if `valid`, else zeros and `state`. Both cost the same."""
    if not is_traced(valid):
        result, _, state = step_if(valid, step, updates, state)
        return result, state

    def run() -> tuple[OptState, Updates]:
        # The zeros keep a NaN out of derivatives, too.
        result, new = step(zero_unless(valid, updates), state)
        return like_state(new, state)[0], result

    traced, types = jax.make_jaxpr(run, return_shape=True)()
    olds = dict(enumerate(jax.tree.leaves(state)))
    leaves = _evaluate(traced, valid, [], olds)
    new, result = jax.tree.unflatten(jax.tree.structure(types), leaves)
    return zero_unless(valid, result), new


def _evaluate(traced: Any, valid: Array, args: Sequence[Any], olds: dict[int, Any]) -> list[Any]:
    """Evaluate a closed jaxpr. Unless `valid`, the result at each key of `olds` is that value."""
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    # Scalars wait until the end: a count that stayed 0 would make a bias correction infinite.
    results = ((i, jaxpr.outvars[i]) for i in olds)
    early = {v: i for i, v in results if not isinstance(v, Literal) and v.aval.shape}
    pending = dict(olds)
    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        own = {k: pending.pop(early[v]) for k, v in enumerate(equation.outvars) if v in early}
        if own and equation.primitive is jit_p:
            outputs = _evaluate_call(equation.params["jaxpr"], valid, inputs, own)
        else:
            outputs = _restored(_apply(equation, inputs), valid, own)
        values.update(zip(equation.outvars, outputs, strict=True))
    return _restored(list(map(read, jaxpr.outvars)), valid, pending)


# A kernel is one jaxpr for all leaves of a shape, so it is rewritten once.
@functools.partial(jax.jit, static_argnums=0)
def _evaluate_call(traced: Any, valid: Array, args: list[Any], olds: dict[int, Any]) -> list[Any]:
    return _evaluate(traced, valid, args, olds)


def _apply(equation: Any, inputs: list[Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]


def _restored(results: list[Any], valid: Array, olds: dict[int, Any]) -> list[Any]:
    return [choose(valid, x, olds[i]) if i in olds else x for i, x in enumerate(results)]
