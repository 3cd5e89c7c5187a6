"""Tell units apart that share a class but not its meaning. See `_core.factory.variants`."""

import dataclasses
from collections.abc import Mapping

from graftax._core.state.components import Keys
from graftax.surgery._anatomy import Anatomy


def mark_variants(
    old: Anatomy, new: Anatomy, before: Mapping[Keys, str] | None, after: Mapping[Keys, str]
) -> None:
    """Give each variant a family of its own. Without `before`, old units are taken to be as new."""
    if before is None:
        meant: dict[object, set[str | None]] = {}
        for unit in new.units:
            meant.setdefault(unit.family(by_fields=False), set()).add(after.get(unit.keys))
        before = {}
        for unit in old.units:
            names = meant.get(unit.family(by_fields=False), set())
            if name := next(iter(names)) if len(names) == 1 else after.get(unit.keys):
                before[unit.keys] = name
    for anatomy, variants in (old, before), (new, after):
        for unit in anatomy.units:
            if unit.keys in variants:
                unit.name += f" ({variants[unit.keys]})"
                plain = {
                    field: dataclasses.replace(unit.slot(field), mean_of=None, debiased_by=None)
                    for field in unit.slots
                }
                unit.fields = {**unit.fields, **plain}
