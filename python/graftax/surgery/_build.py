"""Compute the new state from the sources that were found for it."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from graftax._core.align import structure_of
from graftax._core.types import OptState, Params
from graftax._storage.quantized import Quantized, encode
from graftax.combinators._hyperparams import Setting, settings
from graftax.surgery._anatomy import Anatomy, Unit
from graftax.surgery._errors import MigrationWarning
from graftax.surgery._losses import known_value
from graftax.surgery._matching import Matching
from graftax.surgery._placement import typed_like
from graftax.surgery._sources import Derived, Newborn
from graftax.surgery._start import Start

_USUAL_DECAYS = {"b1": 0.9, "b2": 0.999, "decay": 0.9}
_OTHER_NAMES = {"b1": "beta1", "b2": "beta2"}
_TOLERATED_OVERSHOOT = 1.5
_VALUES = jax.ShapeDtypeStruct((), jnp.float32)


class Build:
    """One application of a plan. It is the `Values` that the sources draw on."""

    def __init__(self, matching: Matching, leaves: Sequence[Any], tx: Any, old_tx: Any) -> None:
        self._matching, self._leaves, self._tx, self._old_tx = matching, leaves, tx, old_tx
        self._arrays: list[Any] = [None] * len(matching.sources)
        self._fresh: dict[int, Array] = {}
        self._biases: dict[tuple[Unit, str], Array] = {}

    def run(self, start: Start, params: Params) -> OptState:
        """Return the new state."""
        new, sources = self._matching.new, self._matching.sources
        # A vector or a stack is either kept whole, or joined from its spans.
        joined = {vector for vector in new.shares if sources[vector] is None}
        recoded = set(filter(self._matching.recodes, range(len(new.shapes)))) | joined
        made_with_codes = {new.scales[n] for n in recoded if n in new.scales}
        todo = [n for n in range(len(new.leaves)) if n not in joined and n not in made_with_codes]
        todo += [n for n, span in new.spans.items() if span.vector in joined]
        needed = {
            new.holder(n)
            for n in todo
            if sources[n] is None or getattr(sources[n], "needs_fresh", False)
        }
        wanted = sorted(needed | {new.scales[n] for n in needed if n in new.scales})
        self._fresh = dict(zip(wanted, start.compute(wanted, params), strict=True))
        given: set[int] = set()
        # Slots may need the new counts and hyperparameters.
        for number in sorted(todo, key=lambda n: isinstance(sources[n], Derived | Newborn)):
            source, like = sources[number], new.leaf(number)
            # Codes that stay codes are handed on as they are. All other work is on values.
            raw = number not in recoded and number not in new.spans
            if not raw and new.holder(number) in new.scales:
                like = _VALUES
            if source is None:
                array = _read(new, self._fresh, number, decode=not raw)
            elif isinstance(source, int):
                array = _read(self._matching.old, self._leaves, source, decode=not raw)
                array = jnp.copy(array) if source in given else array
                given.add(source)
            else:
                array = source.compute(self, number, like.dtype)
            self._put(number, typed_like(array, like), encoding=not raw)
            if number not in new.spans:
                self._fresh.pop(number, None)
        for vector in joined:
            parts = [self._arrays[n].ravel() for n in new.shares[vector]]
            self._put(vector, jnp.concatenate(parts).reshape(new.shapes[vector]), encoding=True)
        for unit in self._matching.partly_new:
            self._warn_of_overshoot(unit)
        return structure_of(new.numbered).unflatten(self._arrays[: len(new.leaves)])

    def _put(self, number: int, array: Array, *, encoding: bool) -> None:
        new = self._matching.new
        if encoding and (scales := new.scales.get(number)) is not None:
            signed = new.leaf(number).dtype == jnp.int8
            array, self._arrays[scales] = encode(array, signed, new.shapes[scales])
        self._arrays[number] = array

    def warn(self, arrays: list[Any]) -> None:
        """Warn of overshoot in `arrays`, which `run` could not judge while they were traced."""
        self._arrays = arrays
        for unit in self._matching.partly_new:
            self._warn_of_overshoot(unit)

    def old(self, number: int) -> Array:
        """An array of the old state."""
        return _read(self._matching.old, self._leaves, number)

    def fresh(self, number: int) -> Array:
        """An array of the new state, as `init` gives it."""
        return _read(self._matching.new, self._fresh, number)

    def count(self, unit: Unit) -> Array:
        """The step count of an old or new unit."""
        counter = unit.counter()
        assert counter, f"{unit.name} has a bias correction or births, so it needs a Count"
        is_new = unit in self._matching.new.units
        array: Array = self._arrays[counter[0]] if is_new else self.old(counter[0])
        return array - counter[1].start

    def bias(self, unit: Unit, decay: str | None) -> Array:
        """The `1 - decay**count` of an old or new unit, or 1 without a decay."""
        if decay is None:
            return jnp.ones((), jnp.float32)
        if (unit, decay) not in self._biases:
            count, value = self.count(unit), self._decay(unit, decay)
            if value is None:
                value = _USUAL_DECAYS.get(decay, 0.999)
                step = known_value(count)
                if step is None or value**step > 0.01:
                    warnings.warn(
                        f"Converting {unit.name} needs its {decay}, to undo its bias correction, "
                        f"and {value} is assumed. Pass graftax's optimizers as tx and old_tx.",
                        MigrationWarning,
                        stacklevel=6,
                    )
            self._biases[unit, decay] = 1 - jnp.asarray(value, jnp.float32) ** count.astype(
                jnp.float32
            )
        return self._biases[unit, decay]

    def _decay(self, unit: Unit, name: str) -> Any:
        found = self._new_settings if unit in self._matching.new.units else self._old_settings
        names = name, _OTHER_NAMES.get(name)
        above = [s for s in found if s.name in names and unit.keys[: len(s.keys)] == s.keys]
        return above[-1].last_used() if above else None

    @functools.cached_property
    def _new_settings(self) -> list[Setting]:
        return settings(
            jax.tree.map(self._arrays.__getitem__, self._matching.new.numbered), self._tx
        )

    @functools.cached_property
    def _old_settings(self) -> list[Setting]:
        state = jax.tree.map(self._leaves.__getitem__, self._matching.old.numbered)
        return settings(state, self._old_tx)

    def _warn_of_overshoot(self, unit: Unit) -> None:
        slots = [unit.slot(field) for field in unit.slots]
        squares = next((s.debiased_by for s in slots if s.debiased_by and not s.signed), None)
        if squares is None or any(slot.births for slot in slots):
            return
        # Only Adam's kind has a first moment to damp the first steps.
        first = self._decay(unit, "b1") if squares == "b2" else 0
        second = self._decay(unit, squares)
        values = [self.count(unit), first, self._decay(unit, "b2") if second is None else second]
        if any(isinstance(value, jax.core.Tracer) for value in values):
            return
        count, b1, b2 = (
            float(np.max(usual if value is None else value))
            for value, usual in zip(values, (0, 0.9, 0.999), strict=True)
        )
        factor, step = overshoot(count, b1, b2)
        if factor > _TOLERATED_OVERSHOOT:
            warnings.warn(
                f"New entries of {unit.name} at {'/'.join(unit.keys)!r} start with zero moments "
                f"under a count of {count:,.0f}, so they overshoot: up to {factor:.1f} times as "
                f"far as under a fresh optimizer, at step {step}. The Adam family takes "
                "track_age=True to mend that.",
                MigrationWarning,
                stacklevel=5,
            )


def overshoot(count: float, b1: float, b2: float) -> tuple[float, int]:
    """How much too far Adam moves a new entry with a steady gradient at worst, and when."""
    age = np.arange(1, 1001)
    first, second = ((1 - b**age) / (1 - b ** (count + age)) for b in (b1, b2))
    ratio = first / np.sqrt(second)
    return float(ratio.max()), int(age[ratio.argmax()])


def _read(anatomy: Anatomy, leaves: Any, number: int, *, decode: bool = True) -> Array:
    if span := anatomy.spans.get(number):
        vector = _read(anatomy, leaves, span.vector)
        if span.is_row:
            return vector[span.start]
        return vector[span.start : span.start + math.prod(span.shape)].reshape(span.shape)
    leaf = leaves[number]
    if decode and number in anatomy.scales:
        return Quantized(leaf, leaves[anatomy.scales[number]]).decode()
    return leaf if isinstance(leaf, Array) else jnp.asarray(leaf)
