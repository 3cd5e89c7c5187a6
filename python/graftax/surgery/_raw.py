"""Read a checkpoint that was restored without a target, and so has only dicts and lists."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from graftax._core.align import structure_of
from graftax._core.errors import first_few
from graftax._core.state.components import Keys
from graftax._core.state.slots import (
    Count,
    Declaration,
    Inner,
    ScheduleStates,
    declarations,
    field_names,
)
from graftax._core.types import Params, PyTree
from graftax._native import leaves_with_keys
from graftax.surgery._anatomy import Anatomy
from graftax.surgery._errors import SurgeryError
from graftax.surgery._model import Model, nested


def has_types(state: PyTree) -> bool:
    """Whether a NamedTuple or dataclass with fields stands anywhere in `state`."""

    def is_typed(node: Any) -> bool:
        return bool(field_names(type(node)))

    return any(map(is_typed, jax.tree.leaves(state, is_leaf=is_typed)))


def plain_keys(tree: PyTree, like: PyTree) -> list[Keys]:
    """The keys of each leaf, without the `value` that a saved NNX variable adds."""
    keys = leaves_with_keys(tree)[0]

    def all_values(paths: Sequence[Keys]) -> bool:
        return bool(paths) and all(path[-1:] == ("value",) for path in paths)

    if all_values(keys) and not all_values(leaves_with_keys(like)[0]):
        return [path[:-1] for path in keys]
    return keys


def plain_params(params: Params, like: Params) -> Params:
    """`params`, with the paths that it had before it was saved."""
    keys, leaves = leaves_with_keys(params)
    plain = plain_keys(params, like) if keys and keys[0][-1:] == ("value",) else keys
    return params if plain == keys else nested(plain, leaves)


def numbered_like(state: PyTree, like: PyTree, name: str) -> PyTree:
    """The structure of `like`, with the number of the leaf of `state` that has each path."""
    have = {"/".join(keys): number for number, keys in enumerate(plain_keys(state, like))}
    want = ["/".join(keys) for keys in leaves_with_keys(like)[0]]
    missing, extra = [path for path in want if path not in have], sorted(have.keys() - set(want))
    if missing or extra:
        lacks = [f"lacks {first_few(list(map(repr, missing)))}"] if missing else []
        adds = [f"also has {first_few(list(map(repr, extra)))}"] if extra else []
        raise SurgeryError(
            f"The state is not that of {name}: it {', and '.join(lacks + adds)}. Pass the "
            "optimizer and parameters that it was made for, and let gx.migrate do the rest."
        )
    return structure_of(like).unflatten(have[path] for path in want)


def dissect_raw(state: PyTree, model: Model, target: Anatomy) -> Anatomy:
    """The anatomy of a state without types, going by its field names."""
    keys, leaves = plain_keys(state, target.numbered), jax.tree.leaves(state)
    mirror = None
    if all(len(path) == 1 for path in keys):
        # In a flat dict, a slash within a parameter's key looks like any other.
        keys = [tuple(path[0].split("/")) for path in keys]
        split = [tuple(path.split("/")) if path else () for path in model.paths]
        mirror = nested(split, range(len(split)))
    known = declarations()
    names = {unit.name for unit in target.units}
    likely = sorted(known, key=lambda declared: declared.name not in names)
    return Anatomy(nested(keys, range(len(keys))), leaves, model, mirror, recogniser(likely))


def recogniser(known: Sequence[Declaration]) -> Callable[[Any], Declaration | None]:
    """A function that finds the first declaration whose fields a dict of numbered leaves has."""

    def recognise(node: Any) -> Declaration | None:
        if type(node) is not dict or not node:
            return None
        # Fields without arrays are not saved. A counter always has one, and vouches for the rest.
        # So do field names that only one class has.
        fitting = [
            declared
            for declared in known
            if node.keys() <= declared.fields.keys()
            and all(
                name in node and type(node[name]) is int
                for name, kind in declared.fields.items()
                if isinstance(kind, Count)
            )
        ]
        if len(fitting) > 1:
            fitting = [d for d in fitting if _has_counter(d) or not _lacks_arrays(node, d)]
        return min(fitting, key=lambda declared: _lacks_arrays(node, declared), default=None)

    return recognise


def _has_counter(declared: Declaration) -> bool:
    return any(isinstance(kind, Count) for kind in declared.fields.values())


def _lacks_arrays(node: Any, declared: Declaration) -> bool:
    absent = (kind for name, kind in declared.fields.items() if name not in node)
    return not all(isinstance(kind, Inner | ScheduleStates) for kind in absent)
