"""The rule for which injected hyperparameters can be set, shared by every way to set one."""

from typing import Any

import jax

from graftax._core.state.slots import Inner, ScheduleStates, declaration


def check_settable(owner: Any, name: str, path: str) -> None:
    """Raise unless the next update would use a new value of `name`.

    Args:
        owner: The state that has `name` in its `Hyperparams` field.
        name: The hyperparameter.
        path: Where the value is, for the message.
    """
    declared = declaration(type(owner))
    for field, kind in declared.fields.items() if declared else ():
        value = getattr(owner, field)
        if isinstance(kind, ScheduleStates) and name in value:
            raise ValueError(
                f"Cannot set {name!r} at {path!r}: its schedule would overwrite it at the next "
                f"update. To set it by hand, build the optimizer with a number for {name} and "
                "carry the state over with gx.migrate(new_tx, state, params, params). To move "
                "along the schedule, use gx.set_step_count(state, n)."
            )
        if isinstance(kind, Inner) and name in init_only_names(value):
            raise ValueError(
                f"Cannot set {name!r} at {path!r}: only init reads it, so the change would do "
                f"nothing. Build the optimizer with the new {name} and call its init, or edit "
                "the slots that it filled with gx.tree.map_at."
            )


def init_only_names(state: Any) -> frozenset[str]:
    """The arguments that the declared states within `state` read only in `init`."""
    names: frozenset[str] = frozenset()
    for node in jax.tree.leaves(state, is_leaf=lambda x: declaration(type(x)) is not None):
        if declared := declaration(type(node)):
            inner = [getattr(node, f) for f, k in declared.fields.items() if isinstance(k, Inner)]
            names |= declared.init_only | init_only_names(inner)
    return names
