"""All eight edits at once, on every factory of the contract's table, and on optax's namesake."""

import jax
import numpy as np
import optax
import pytest

import graftax as gx
from graftax._core.state.components import components
from graftax._core.state.slots import Slot
from graftax.surgery import Copy, Drop, Rename, Reset, Resize, Stack, SurgeryError, Take, Unstack
from support.catalog import cases, resolve
from support.training import make

pytestmark = pytest.mark.filterwarnings("ignore::graftax.surgery.MigrationWarning")

M = (5, 6)
OLD = {"same": M, "a": M, "grow": M, "rows": M, "again": M, "gone": M}
NEW = {"same": M, "b": M, "twin": M, "grow": (5, 8), "rows": (4, 6), "again": M, "added": M}
EDITS = [
    Rename("a", "b"),
    Copy("b", "twin"),
    Resize("grow"),
    Take("rows", [4, -1, 0, 0]),
    Reset("again", [1]),
    Drop("gone"),
]
LAYERS, STACKED = {"l0": (3, 5, 6), "l1": (3, 5, 6)}, {"all": (2, 3, 5, 6)}
CHANGES = [
    (OLD, NEW, EDITS),
    (LAYERS, STACKED, [Stack("l*", "all")]),
    (STACKED, LAYERS, [Unstack("all", "l*")]),
]


def marked(state):
    """A state of the same types in which every float is different."""
    rng = np.random.default_rng(0)

    def mark(x):
        is_float = jax.numpy.issubdtype(x.dtype, np.floating)
        return jax.numpy.asarray(rng.uniform(1, 2, x.shape).astype(x.dtype)) if is_float else x

    return jax.tree.map(mark, state)


def slots(state):
    return [kind for c in components(state) for kind in c.fields.values() if isinstance(kind, Slot)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("case", "lib"),
    [(case, lib) for case in cases() for lib in ([gx] if case.own else [gx, optax])],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
def test_no_learned_state_is_lost_and_the_result_fits(case, lib):
    subject = case.subject(lib)
    packed = case.call.name == "packed"
    # These trees have leaves to stack as they are, and the edits would not reach their twins.
    tx, prepare = subject.tx, dict if packed else subject.prepare
    # These take matrices only, or send other ranks to another optimizer.
    matrices_only = "muon" in str(case) or "DimensionNumbers" in repr(case.call)
    for before, after, edits in CHANGES[:1] if matrices_only else CHANGES:
        old, new = prepare(make(before)), prepare(make(after, seed=1))
        state = marked(tx.init(old))
        if any(slot.history and slot.learned for slot in slots(state)):
            with pytest.raises(SurgeryError, match=r"history .* Reset\('\*\*'\)"):
                gx.migrate(tx, state, old, new, *edits)
            edits = [*edits, Reset("**")]
        result = gx.migrate(tx, state, old, new, *edits)
        gx.check_state(tx, result, new)
        if before is not OLD or any(slot.history for slot in slots(state)):
            continue
        states = [(state, old), (result, new), (tx.init(new), new)]
        if packed:
            states = [(gx.migrate(resolve(gx, case.call.args[0]), s, p, p), p) for s, p in states]
        had, has, fresh = (gx.to_flat(s) for s, _ in states)
        for path, array in has.items():
            keys = path.split("/")
            if "same" in keys:
                assert np.array_equal(array, had[path]) if packed else array is had[path]
            elif "b" in keys or "twin" in keys:
                source = "/".join("a" if key in ("b", "twin") else key for key in keys)
                np.testing.assert_array_equal(array, had[source], path)
            elif "added" in keys and "born" not in keys:
                np.testing.assert_array_equal(array, fresh[path], path)
            elif "grow" in keys and array.shape == NEW["grow"]:
                np.testing.assert_array_equal(array, np.hstack([had[path], fresh[path][:, 6:]]))
            elif "rows" in keys and array.shape == NEW["rows"]:
                want = [had[path][4], fresh[path][1], had[path][0], had[path][0]]
                np.testing.assert_array_equal(array, want, path)


def test_flatten_s_vector_follows_the_edits_as_separate_slots_do():
    plain, old, new = gx.adam(0.1), make(OLD), make(NEW)
    flat, state = gx.flatten(plain), marked(plain.init(old))
    raveled = gx.migrate(flat, state, old, old)
    assert gx.migrate(flat, raveled, old, old)[0].mu is raveled[0].mu
    want = gx.migrate(plain, state, old, new, *EDITS)[0].nu
    got = gx.migrate(flat, raveled, old, new, *EDITS)[0].nu
    np.testing.assert_array_equal(got, np.concatenate([x.ravel() for x in jax.tree.leaves(want)]))
