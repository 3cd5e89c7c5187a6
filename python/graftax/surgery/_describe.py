"""Say what a state holds."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from graftax._core.align import leaf_paths
from graftax._core.numerics import byte_size
from graftax._core.state.components import Keys, children
from graftax._core.state.slots import Declaration, Inner, ScheduleStates, declaration, declarations
from graftax._core.types import OptState
from graftax.surgery._model import dtype_of, nested, shape
from graftax.surgery._placement import is_key
from graftax.surgery._raw import has_types, plain_keys, recogniser
from graftax.surgery._report import Report, grouped, show_bytes, show_type

_GROUPS_SHOWN = 8


def describe(state: OptState) -> Report:
    """Report each field of a state: its class, arrays, bytes and shapes, and the scalars' values.

    Repeated layers share a line. The state may be a raw checkpoint, or hold `ShapeDtypeStruct`s.
    The report shows as a table in a notebook.

    Examples:
        >>> params = {f"layer_{i}": jnp.ones((50, 5)) for i in range(12)}
        >>> gx.describe(gx.sgd(0.1, momentum=0.9).init(params))
        12 arrays, 12 kB
        path             class       arrays  bytes  holds
        0/trace          TraceState  12      12 kB
          layer_{0..11}              12      12 kB  float32[50, 5]
    """
    leaves = jax.tree.leaves(state)
    sizes = [byte_size(shape(leaf), dtype_of(leaf)) for leaf in leaves]
    numbered = jax.tree.unflatten(jax.tree.structure(state), range(len(leaves)))
    typed = has_types(state)
    if not typed:
        keys = [tuple("/".join(path).split("/")) for path in plain_keys(state, None)]
        numbered = nested(keys, range(len(leaves)))

    def row(path: str, owner: str, numbers: Sequence[int], holds: str) -> list[str]:
        return [path, owner, f"{len(numbers):,}", show_bytes(sum(sizes[n] for n in numbers)), holds]

    def details(paths: Sequence[str], numbers: Sequence[int], indent: str) -> Iterator[list[str]]:
        alike = collections.defaultdict(list)
        for path, number in zip(paths, numbers, strict=True):
            alike[_contents(leaves[number], len(numbers))].append((path, number))
        groups = [
            (pattern, [found[i][1] for i in members], holds)
            for holds, found in alike.items()
            for pattern, members in grouped(path for path, _ in found)
        ]
        groups.sort(key=lambda group: -sum(sizes[number] for number in group[1]))
        yield from (row(indent + path, "", ns, holds) for path, ns, holds in groups[:_GROUPS_SHOWN])
        if rest := [number for _, ns, _ in groups[_GROUPS_SHOWN:] for number in ns]:
            yield row(f"{indent}other paths", "", rest, "")

    rows, loose = [], {}
    for path, owner, value in _fields(numbered, (), recogniser([] if typed else declarations())):
        paths, numbers = leaf_paths(value), jax.tree.leaves(value)
        if owner is None:
            loose["/".join(path)] = value
        elif paths == [""]:
            rows.append(
                row("/".join(path), owner * typed, numbers, _contents(leaves[numbers[0]], 1))
            )
        elif paths:
            rows += [
                row("/".join(path), owner * typed, numbers, ""),
                *details(paths, numbers, "  "),
            ]
    rows += details(list(loose), list(loose.values()), "")
    title = f"{len(leaves):,} array{'s' * (len(leaves) != 1)}, {show_bytes(sum(sizes))}"
    return Report(title, ["path", "class", "arrays", "bytes", "holds"], rows)


def _fields(
    node: Any, keys: Keys, recognise: Callable[[Any], Declaration | None]
) -> Iterator[tuple[Keys, str | None, Any]]:
    """Each declared field with its class's name, and each leaf outside those with None."""
    declared = declaration(type(node)) or recognise(node)
    if type(node) is int:
        yield keys, None, node
    for step, child in children(node):
        if declared and not isinstance(declared.fields[str(step)], Inner | ScheduleStates):
            yield (*keys, str(step)), declared.name, child
        else:
            yield from _fields(child, (*keys, str(step)), recognise)


def _contents(leaf: Any, among: int) -> str:
    """The type, and the value of a scalar that is one of a few."""
    known = not isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer)
    if known and among <= _GROUPS_SHOWN and not shape(leaf) and not is_key(dtype_of(leaf)):
        return f"{show_type(leaf)} = {np.asarray(leaf)!s}"
    return show_type(leaf)
