"""Carry a migration out on the mesh of the new parameters."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from graftax._core.align import structure_of
from graftax._core.kernel.resharding import retyped, with_auto_axes
from graftax._core.types import OptState, Params
from graftax.surgery._build import Build
from graftax.surgery._edits import Edit
from graftax.surgery._matching import Matching
from graftax.surgery._placement import placed, sharding_of
from graftax.surgery._sharded import computed_on, constrained, entered
from graftax.surgery._shardings import AnyMesh, meshes_of, spread_out
from graftax.surgery._start import Start, unplaced


def destination(params: Params) -> AnyMesh | None:
    """The mesh that the new state goes to, if the parameters say how they lie on one."""
    leaves = jax.tree.leaves(params)
    meshes = meshes_of(leaves)
    if len(meshes) != 1:
        return None
    known = isinstance(meshes[0], Mesh) and not any(isinstance(x, jax.core.Tracer) for x in leaves)
    return meshes[0] if known or meshes[0].explicit_axes else None


def loosened(edit: Edit, mesh: AnyMesh | None) -> Edit:
    """`edit` with traced indices that can be used where `mesh` has only Auto axes."""
    if mesh is None or not isinstance(edit, Edit):
        return edit
    auto = with_auto_axes(mesh.abstract_mesh)
    traced = {name: x for name, x in vars(edit).items() if isinstance(x, jax.core.Tracer)}
    return dataclasses.replace(edit, **{name: retyped(x, auto) for name, x in traced.items()})


def off_the_mesh(leaves: list[Any], params: Params) -> list[Any]:
    """The old arrays, moved to the parameters' device if those were all put on one."""
    if not meshes_of(leaves):
        return leaves
    homes = set(map(sharding_of, jax.tree.leaves(params)))
    home = homes.pop() if len(homes) == 1 else None
    return [placed(x, home) for x in leaves] if home and len(home.device_set) == 1 else leaves


def build_on(
    mesh: AnyMesh,
    shardings: Sequence[NamedSharding],
    matching: Matching,
    leaves: Sequence[Any],
    txs: tuple[Any, Any],
    params: Params,
) -> OptState:
    """Return the new state, with those shardings. `txs` are the new and the old optimizer."""
    old, new = matching.old, matching.new
    heirs = {s: n for n, s in enumerate(matching.sources[: len(new.leaves)]) if type(s) is int}
    others = {n for unit in old.units for cells in unit.others.values() for n in cells.values()}
    used = set(map(old.holder, matching.used() | others))
    used |= {old.scales[n] for n in used if n in old.scales}

    def moved(number: int) -> Any:
        leaf, own, heir = leaves[number], old.shapes[number], heirs.get(number)
        if meshes_of([leaf]) == [mesh]:
            return leaf
        if heir is not None and new.shapes[heir] == own:
            return _put(leaf, shardings[heir])
        return _put(leaf, spread_out(own, mesh))

    arrays = {number: moved(number) for number in range(len(leaves)) if number in used}
    kept: dict[int, int] = {}

    def compute(inputs: tuple[dict[int, Any], Params]) -> dict[int, jax.Array]:
        given, params = inputs
        build = Build(matching, [given.get(n, x) for n, x in enumerate(leaves)], *txs)
        state = build.run(Start(txs[0], params), params)
        numbers, results = {id(x): n for n, x in given.items()}, {}
        for number, array in enumerate(jax.tree.leaves(state)):
            if id(array) in numbers:
                kept[number] = numbers.pop(id(array))
            else:
                results[number] = array
        return results

    params = jax.tree.map(lambda p: p if isinstance(p, jax.Array) else unplaced(p), params)
    results = computed_on(mesh, compute, (arrays, params), shardings)
    results.update({n: _put(arrays[source], shardings[n]) for n, source in kept.items()})
    ordered = [results[number] for number in range(len(shardings))]
    with entered(mesh):
        Build(matching, leaves, *txs).warn(ordered)
    return structure_of(new.numbered).unflatten(ordered)


def _put(leaf: Any, sharding: NamedSharding) -> Any:
    if isinstance(sharding.mesh, Mesh) and not isinstance(leaf, jax.core.Tracer):
        return placed(leaf, sharding)
    return constrained(jnp.asarray(leaf), sharding)
