"""Plan a migration from shapes alone, and carry it out."""

import copy
from typing import Any

import jax
from jax.sharding import NamedSharding

from graftax._core.align import leaf_paths, structure_of
from graftax._core.errors import first_few
from graftax._core.factory.recipe import same_recipe
from graftax._core.types import GradientTransformation, OptState, Params
from graftax.surgery._anatomy import Anatomy, dissect
from graftax.surgery._build import Build
from graftax.surgery._edits import Edit
from graftax.surgery._errors import SurgeryError
from graftax.surgery._lineage import Lineage
from graftax.surgery._losses import Losses
from graftax.surgery._matching import Matching
from graftax.surgery._model import Model, shape
from graftax.surgery._problems import Problems
from graftax.surgery._raw import dissect_raw, has_types, numbered_like, plain_params
from graftax.surgery._relocate import build_on, destination, loosened, off_the_mesh
from graftax.surgery._sharded import automatic
from graftax.surgery._shardings import AnyMesh, check_sizes, follow_params, need_mesh, split_axis
from graftax.surgery._start import Start
from graftax.surgery._summary import Summary
from graftax.surgery._variants import mark_variants


def _paths_of(action: str, meaning: str) -> Any:
    return property(lambda plan: plan._summary.paths(action), doc=f"The paths of {meaning}.")


def _old_start(old_tx: Any, old_params: Params, stand_in: Params) -> Start:
    try:
        return Start(old_tx, old_params, "old_tx", shapes_only=True)
    except Exception:
        if stand_in is None:
            raise
    # A mask may name parameters that have no state, which `old_params` need not list. A typed
    # state only asks for the kinds of the old links, and any parameters show those.
    return Start(old_tx, stand_in, "old_tx", shapes_only=True)


class Plan:
    """What `migrate` would do with each array. Print it to see. Make it with `plan_migration`."""

    kept = _paths_of("kept", "the arrays that stay as and where they are")
    moved = _paths_of("moved", "the arrays that stay as they are, at a new path")
    resized = _paths_of("resized", "the arrays that follow a change of their parameter's shape")
    converted = _paths_of("converted", "the arrays that change their dtype, layout or class")
    fresh = _paths_of("fresh", "the arrays that start as `init` starts them")
    dropped = _paths_of("dropped", "the old state's arrays that are let go")

    def __init__(
        self,
        tx: Any,
        state: OptState,
        old_params: Params,
        new_params: Params,
        edits: tuple[Edit, ...],
        old_tx: Any,
        strict: bool,
        shard_over: str | None = None,
    ) -> None:
        self._tx, self._old_tx, self._new_params = tx, old_tx, new_params
        self._structure = structure_of(state)
        self._shard_over, mesh = shard_over, destination(new_params)
        old_params = plain_params(old_params, new_params)
        old_model, new_model = Model(old_params), Model(new_params)
        problems = Problems()
        check_sizes(new_model)
        edits = tuple(loosened(edit, mesh) for edit in edits)
        with automatic(mesh):
            lineage = Lineage(old_model, new_model, edits, problems)

        self._start = Start(tx, new_params, shapes_only=mesh is not None)
        new = dissect(self._start.state, new_model)
        raw = not has_types(state) and has_types(self._start.state)
        same = None if old_tx is None else same_recipe(old_tx, tx)
        before = None
        if same is False or (raw and same):
            before = _old_start(old_tx, old_params, None if raw else new_params)
        if raw and before:
            numbered = numbered_like(state, before.state, "old_tx for old_params")
            old = Anatomy(numbered, jax.tree.leaves(state), old_model)
        else:
            old = dissect_raw(state, old_model, new) if raw else dissect(state, old_model)

        mark_variants(old, new, before.variants if before else None, self._start.variants)
        by_fields = raw and old_tx is None
        self._matching = Matching(
            old, new, lineage.origins, by_fields=by_fields, same_optimizer=same
        )
        dropped = Losses(self._matching, lineage, problems).dropped
        if strict:
            problems.raise_any()
        self._summary = Summary(self._matching, dropped, problems, by_fields, same is None)
        if mesh is not None:
            self._shardings(mesh, jax.tree.leaves(state), new_model)
        old.forget_values()

    def _shardings(self, mesh: AnyMesh, leaves: list[Any], model: Model) -> list[NamedSharding]:
        new = copy.copy(self._matching.new)
        new.model = model
        shard_over = self._shard_over or split_axis(self._matching.old, leaves, model, mesh)
        return follow_params(new, mesh, shard_over)

    @property
    def notes(self) -> tuple[str, ...]:
        """What else there is to know, as sentences."""
        return self._summary.notes

    def apply(self, state: OptState, new_params: Params = None) -> OptState:
        """Return the new state. `state` is not changed, and shares the arrays that are kept.

        Args:
            state: A state with the structure and shapes of the one that was planned for.
            new_params: The new parameters, if the plan had only their shapes and the optimizer
                starts a slot from their values.
        """
        leaves = jax.tree.leaves(state)
        old = self._matching.old
        if structure_of(state) != self._structure:
            changed = sorted(set(leaf_paths(state)) ^ set(old.paths))
            at = f" at {first_few(list(map(repr, changed)))}" if changed else ""
            raise SurgeryError(f"The state differs from the one planned for{at}. Plan again.")
        for number, leaf in enumerate(leaves):
            if shape(leaf) != old.shapes[number]:
                raise SurgeryError(
                    f"The state has shape {shape(leaf)} at {old.paths[number]!r}, but the plan is "
                    f"for {old.shapes[number]}. Plan again."
                )
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise SurgeryError(
                    f"The state has only a shape at {old.paths[number]!r}. Apply the plan to "
                    "arrays, or use gx.plan_migration to look at it."
                )
        if new_params is None:
            new_params = self._new_params
        elif Model(new_params).shapes != self._matching.new.model.shapes:
            raise SurgeryError("new_params has other shapes than the plan is for. Plan again.")
        if (mesh := destination(new_params)) is not None:
            shardings = self._shardings(mesh, leaves, Model(new_params))
            txs = self._tx, self._old_tx
            return build_on(mesh, shardings, self._matching, leaves, txs, new_params)
        need_mesh(self._shard_over)
        leaves = off_the_mesh(leaves, new_params)
        return Build(self._matching, leaves, self._tx, self._old_tx).run(self._start, new_params)

    def __repr__(self) -> str:
        return repr(self._summary.report())

    def _repr_html_(self) -> str:
        return self._summary.report()._repr_html_()


def plan_migration(
    tx: GradientTransformation,
    state: OptState,
    old_params: Params,
    new_params: Params,
    *edits: Edit,
    old_tx: GradientTransformation | None = None,
    strict: bool = True,
    shard_over: str | None = None,
) -> Plan:
    """Work out what `migrate` would do, from shapes alone. It takes the same arguments.

    Examples:
        >>> tx, old = gx.sgd(0.1, momentum=0.9), {"body": jnp.ones(4)}
        >>> plan = gx.plan_migration(tx, tx.init(old), old, {**old, "head": jnp.ones(2)})
        >>> plan.kept, plan.fresh
        (('0/trace/body',), ('0/trace/head',))
    """
    return Plan(tx, state, old_params, new_params, edits, old_tx, strict, shard_over)


def migrate(
    tx: GradientTransformation,
    state: OptState,
    old_params: Params,
    new_params: Params,
    *edits: Edit,
    old_tx: GradientTransformation | None = None,
    strict: bool = True,
    shard_over: str | None = None,
) -> OptState:
    """Carry an optimizer's state over to a changed model, a changed optimizer, or both.

    What is unchanged is the same array, and what is new starts as `tx.init` would start it. If
    `new_params` are on a mesh, the result has the shardings of `state_shardings`.

    Args:
        tx: The optimizer that goes on.
        state: The old state: graftax's, optax's, or a checkpoint restored without a target.
        old_params: The parameters that `state` belongs to, or their shapes.
        new_params: The parameters that go on.
        *edits: How the parameters changed, in order. See `gx.surgery`. New ones need no edit.
        old_tx: The optimizer that made `state`. It gives a raw checkpoint its types. If it is not
            `tx`, injected hyperparameters come from `tx`. Without it, they stay as they are
            unless the state's structure shows that the optimizer changed.
        strict: False drops state that has no place in the result, and does not raise.
        shard_over: As in `state_shardings`. By default, the axis that `state` is split over.

    Raises:
        SurgeryError: Learned state would be lost, an edit does not fit, or the mesh does not
            divide a parameter.

    Examples:
        >>> tx, old, new = gx.sgd(0.1, momentum=0.9), {"w": jnp.ones(2)}, {"w": jnp.ones(3)}
        >>> _, state = tx.update(old, tx.init(old))
        >>> gx.migrate(tx, state, old, new, gx.surgery.Resize("w"))[0].trace
        {'w': Array([1., 1., 0.], dtype=float32)}
    """
    return Plan(tx, state, old_params, new_params, edits, old_tx, strict, shard_over).apply(state)
