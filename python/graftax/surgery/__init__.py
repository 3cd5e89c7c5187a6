"""Carry an optimizer's state over to a changed model or optimizer.

Edits say how the *parameters* changed. Each state class declares how its arrays follow a
parameter's axes, so the same edit is right for every optimizer.
"""

from graftax.surgery._compare import check_state, diff
from graftax.surgery._describe import describe
from graftax.surgery._edits import Copy, Drop, Rename, Reset, Resize, Stack, Take, Unstack
from graftax.surgery._errors import MigrationWarning, SurgeryError
from graftax.surgery._flat import from_flat, to_flat
from graftax.surgery._plan import Plan, migrate, plan_migration
from graftax.surgery._report import Report
from graftax.surgery._sharded import init_sharded, state_shardings

__all__ = [
    "Copy",
    "Drop",
    "MigrationWarning",
    "Plan",
    "Rename",
    "Report",
    "Reset",
    "Resize",
    "Stack",
    "SurgeryError",
    "Take",
    "Unstack",
    "check_state",
    "describe",
    "diff",
    "from_flat",
    "init_sharded",
    "migrate",
    "plan_migration",
    "state_shardings",
    "to_flat",
]
