"""Carry an optimizer's state over to a changed model or optimizer.

Edits say how the *parameters* changed. Each state class declares how its arrays follow a
parameter's axes, so the same edit is right for every optimizer.
"""

from graftax.surgery._edits import Copy, Drop, Rename, Reset, Resize, Stack, Take, Unstack
from graftax.surgery._errors import MigrationWarning, SurgeryError
from graftax.surgery._plan import Plan, migrate, plan_migration

__all__ = [
    "Copy",
    "Drop",
    "MigrationWarning",
    "Plan",
    "Rename",
    "Reset",
    "Resize",
    "Stack",
    "SurgeryError",
    "Take",
    "Unstack",
    "migrate",
    "plan_migration",
]
