"""Where each array of a state belongs on a mesh: a slot follows its parameter's axes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from graftax._core.kernel.resharding import split_by
from graftax._core.state.slots import Axes, Shape
from graftax._storage.quantized import scales_sharding
from graftax.surgery._anatomy import Anatomy
from graftax.surgery._errors import SurgeryError
from graftax.surgery._model import Model
from graftax.surgery._placement import named_sharding

AnyMesh: TypeAlias = Mesh | AbstractMesh
# The mesh axes that split each axis of an array.
Split: TypeAlias = list[tuple[str, ...]]

# `shard_over` leaves an array whole if it cannot split it and it has at most so many elements.
_SMALL = 2**16


class _SlotArray(NamedTuple):
    number: int
    param: int | None
    axes: Axes
    splittable: bool


def meshes_of(leaves: Sequence[Any]) -> list[AnyMesh]:
    """The meshes that arrays are on. A tracer's counts only if no array names the devices."""
    meshes = list(dict.fromkeys(s.mesh for s in map(named_sharding, leaves) if s is not None))
    concrete: list[AnyMesh] = [mesh for mesh in meshes if isinstance(mesh, Mesh)]
    return concrete or meshes


def need_mesh(shard_over: str | None) -> None:
    """Refuse `shard_over` for parameters whose shardings are not known."""
    if shard_over is not None:
        raise SurgeryError(
            f"shard_over={shard_over!r} needs parameters on one mesh. Place them first, outside "
            "jit: jax.device_put(params, jax.NamedSharding(mesh, jax.P()))."
        )


def check_sizes(model: Model) -> None:
    """Refuse a parameter that its own sharding does not divide. Only a shape can be one."""
    for param, (leaf, full) in enumerate(zip(model.leaves, model.shapes, strict=True)):
        if isinstance(leaf, jax.ShapeDtypeStruct) and (sharding := named_sharding(leaf)):
            for size, names in zip(full, split_by(sharding.spec, len(full)), strict=False):
                if size % (parts := _parts(sharding.mesh, names)):
                    raise SurgeryError(
                        f"{model.paths[param]!r} has shape {full}, but its sharding splits the "
                        f"axis of size {size} into {parts} parts. Pad that axis to "
                        f"{size + -size % parts}, or shard another."
                    )


def follow_params(state: Anatomy, mesh: AnyMesh, shard_over: str | None) -> list[NamedSharding]:
    """The sharding of each leaf of a state. What is no slot is replicated."""
    if shard_over is not None and shard_over not in mesh.axis_names:
        raise SurgeryError(
            f"shard_over={shard_over!r} is no axis of the parameters' mesh. Pass one of "
            f"{list(mesh.axis_names)}."
        )
    shardings = [NamedSharding(mesh, PartitionSpec())] * len(state.leaves)
    for array in _slot_arrays(state):
        own, split = state.shapes[array.number], _inherited(state, array)
        if shard_over is not None and array.splittable and not _uses(split, shard_over):
            axis = _widest(own, split, array.axes, mesh, shard_over)
            if axis is not None:
                split[axis] += (shard_over,)
            elif math.prod(own) > _SMALL and not _is_stack(state, array.number):
                path = state.paths[array.number]
                owner = path if array.param is None else state.model.paths[array.param]
                raise SurgeryError(
                    f"shard_over={shard_over!r} cannot split the state of {owner!r} into "
                    f"{mesh.shape[shard_over]} parts: that divides no axis of {path!r}, of shape "
                    f"{own} and spec {_spec(split)}. Pad an axis, or leave shard_over out."
                )
        shardings[array.number] = NamedSharding(mesh, _spec(split))
    for codes, scales in state.scales.items():
        shardings[scales] = scales_sharding(shardings[codes], state.shapes[scales])
    return shardings


def split_axis(old: Anatomy, leaves: Sequence[Any], new: Model, mesh: AnyMesh) -> str | None:
    """The axis of `mesh` that an old state was given as `shard_over`, if there is one."""
    candidates = list(mesh.axis_names)
    if not meshes_of(old.model.leaves):
        # The old parameters are bare shapes, so the new ones must tell which axes were theirs.
        splits = [_split(leaf, len(own)) for leaf, own in zip(new.leaves, new.shapes, strict=True)]
        candidates = [name for name in candidates if not any(_uses(s, name) for s in splits)]
    votes: dict[str, set[bool]] = {name: set() for name in candidates}
    for array in _slot_arrays(old):
        sharding = named_sharding(leaves[array.number])
        if sharding is None or not array.splittable:
            continue
        own, split = old.shapes[array.number], _inherited(old, array)
        for name in set(candidates).intersection(sharding.mesh.axis_names):
            if _uses(split, name):
                continue
            if _widest(own, split, array.axes, sharding.mesh, name) is not None:
                votes[name].add(_uses(split_by(sharding.spec, len(own)), name))
    return next((name for name in candidates if votes[name] == {True}), None)


def spread_out(own: Shape, mesh: AnyMesh) -> NamedSharding:
    """A sharding that splits a shape over as many of the mesh's axes as divide it."""
    split: Split = [()] * len(own)
    for name in mesh.axis_names:
        if (axis := _widest(own, split, tuple(range(len(own))), mesh, name)) is not None:
            split[axis] += (name,)
    return NamedSharding(mesh, _spec(split))


def _slot_arrays(state: Anatomy) -> Iterator[_SlotArray]:
    shares: dict[int, list[_SlotArray]] = {}
    for unit in state.units:
        for field, cells in unit.slots.items():
            # Births broadcast against every shard of their parameter, and are tiny.
            splittable = not unit.slot(field).births
            for param, parts in cells.items():
                for part, number in parts.items():
                    if isinstance(axes := state.axes(unit, field, param, part), tuple):
                        array = _SlotArray(number, param, axes, splittable)
                        if span := state.spans.get(number):
                            shares.setdefault(span.vector, []).append(array)
                        else:
                            yield array
    for number, (first, *rest) in shares.items():
        own = state.shapes[number]
        if number >= len(state.leaves):
            continue
        if len(own) == 1:
            yield _SlotArray(number, None, (0,), first.splittable)
        else:
            # A stack of `packed` follows its rows' parameters where those agree.
            agree = all(_inherited(state, row) == _inherited(state, first) for row in rest)
            leader = first.param if agree else None
            yield _SlotArray(number, leader, (None, *first.axes), first.splittable)


def _is_stack(state: Anatomy, number: int) -> bool:
    """A stack may be large, but its rows are small."""
    return len(state.shapes[number]) > 1 and any(s.vector == number for s in state.spans.values())


def _inherited(state: Anatomy, array: _SlotArray) -> Split:
    if array.param is None:
        return [()] * len(array.axes)
    split = _split(state.model.leaves[array.param], len(state.model.shapes[array.param]))
    # A square preconditioner follows one axis twice, but a mesh axis can split only one.
    return [() if a is None or a in array.axes[:i] else split[a] for i, a in enumerate(array.axes)]


def _split(leaf: Any, rank: int) -> Split:
    sharding = named_sharding(leaf)
    return split_by(sharding.spec if sharding else PartitionSpec(), rank)


def _widest(own: Shape, split: Split, axes: Axes, mesh: AnyMesh, name: str) -> int | None:
    """The longest axis of a shard that follows the parameter, and that a mesh axis divides."""
    sizes = {i: own[i] // _parts(mesh, split[i]) for i, a in enumerate(axes) if a is not None}
    fitting = [i for i, size in sizes.items() if size and size % mesh.shape[name] == 0]
    return max(fitting, key=sizes.__getitem__, default=None)


def _parts(mesh: AnyMesh, names: tuple[str, ...]) -> int:
    return math.prod(mesh.shape.get(name, 1) for name in names)


def _uses(split: Split, name: str) -> bool:
    return any(name in names for names in split)


def _spec(split: Split) -> PartitionSpec:
    return PartitionSpec(*(names[0] if len(names) == 1 else names or None for names in split))
