"""Change the trees that mirror the weights, such as their average, as the weights are changed."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp

from graftax._core.errors import SurgeryError
from graftax._core.numerics import is_inexact, wide_dtype
from graftax._layout.leaves import Kind
from graftax.surgery.change.lower import Change
from graftax.surgery.plan.distances import apart
from graftax.surgery.run import ops
from graftax.surgery.run.program import Apply, Call, Expr, Load, fused, ordered


def rewired(roots: Sequence[Expr], swap: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Expressions in which some nodes are others, which are taken as they are."""
    done: dict[Expr, Expr] = {}
    for node in ordered(roots, lambda node: () if swap(node) else node.inputs):
        if (other := swap(node)) is None and isinstance(node, Apply | Call):
            other = dataclasses.replace(node, inputs=tuple(map(done.__getitem__, node.inputs)))
        done[node] = other or node
    return list(map(done.__getitem__, roots))


def _is_choice(node: Expr) -> bool:
    """Whether a node is the indices or the mask that a ranking or a comparison gives."""
    if not (isinstance(node, Call) and isinstance(node.function, operator.itemgetter)):
        return False
    equation = getattr(getattr(node.inputs[0], "function", None), "equation", None)
    if equation is None or equation.primitive.name == "convert_element_type":
        return False
    result = node.function(equation.outvars).aval.dtype
    of_floats = any(jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in equation.invars)
    return of_floats and not jnp.issubdtype(result, jnp.inexact)


def _choices(roots: Sequence[Expr]) -> list[Expr]:
    return list(filter(_is_choice, ordered(roots, lambda x: () if _is_choice(x) else x.inputs)))


def mirrored(main: Sequence[Expr], own: Sequence[Expr], arrays: Mapping[int, Load]) -> list[Expr]:
    """A mirror's new values. What a change picks by value, the main weights pick for both.

    Args:
        main: The new weights.
        own: The same change, traced for the mirror's dtypes.
        arrays: The mirror's array for each old weight that has one.
    """
    ours, theirs = _choices(own), _choices(main)
    if len(ours) != len(theirs):
        raise SurgeryError("The change must pick weights in the same way, whatever their dtype.")
    swaps: dict[Expr, Expr] = {Load("old", param): array for param, array in arrays.items()}
    return rewired(own, (swaps | dict(zip(ours, theirs, strict=True))).get)


def slow(change: Change, param: int, fast: Expr, kind: Kind, arrays: Mapping[int, Load]) -> Expr:
    """One of Lookahead's slow weights, as far from its fast one as it was."""
    node = change.nodes.get(param)
    if (old := fast.number if isinstance(fast, Load) else change.kept.item(param)) >= 0:
        return arrays[old]
    if node is None or not is_inexact(kind.dtype):
        return fast
    wide = apart(node, param, wide_dtype(kind.dtype), lambda old: arrays[old.param])
    return fused([Apply(ops.finish, (wide,), (kind,))], {Load("new", param): fast})[0]
