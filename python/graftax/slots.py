"""Declare what each field of your own state class is, for lookup and surgery to read."""

from graftax._core.state.slots import (
    Count,
    Global,
    Inner,
    Slot,
    SlotShapes,
    declare,
    elementwise,
    per_leaf,
)

__all__ = ["Count", "Global", "Inner", "Slot", "SlotShapes", "declare", "elementwise", "per_leaf"]
