"""Say what a state holds."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from graftax._core.numerics import byte_size
from graftax._core.state.raw import is_raw
from graftax._core.state.slots import declarations
from graftax._core.types import OptState
from graftax._layout.fronts import plain_layout
from graftax._layout.leaves import Leaves, is_key, is_known, kind_of
from graftax._reports.tables import Report, grouped, show_bytes, show_type
from graftax._sharding.placement import sharding_of

_GROUPS_SHOWN = 8


def describe(state: OptState) -> Report:
    """Report each field of a state: its class, arrays, bytes and shapes, and the scalars' values.

    Repeated layers share a line. The state may be a raw checkpoint, or hold `ShapeDtypeStruct`s.
    If it is sharded or offloaded, notes give the bytes for each device and kind of memory.
    The report shows as a table in a notebook.

    Examples:
        >>> params = {f"layer_{i}": jnp.ones((50, 5)) for i in range(12)}
        >>> gx.describe(gx.sgd(0.1, momentum=0.9).init(params))
        12 arrays, 12 kB
        path             class       arrays  bytes  holds
        0/trace          TraceState  12      12 kB
          layer_{0..11}              12      12 kB  float32[50, 5]
    """
    stored, leaves, _ = Leaves.of(state, "The state")
    layout, raw = plain_layout(state, stored, leaves), is_raw(stored.outline)
    sizes = [byte_size(*stored.kind(number)[:2]) for number in range(len(stored))]

    def row(path: str, owner: str, numbers: Sequence[int], holds: str) -> list[str]:
        return [path, owner, f"{len(numbers):,}", show_bytes(sum(sizes[n] for n in numbers)), holds]

    def details(paths: Sequence[str], numbers: Sequence[int], indent: str) -> Iterator[list[str]]:
        alike = collections.defaultdict(list)
        for path, number in zip(paths, numbers, strict=True):
            alike[_contents(leaves[number], len(numbers))].append((path, number))
        groups = [
            (pattern, [found[i][1] for i in members], holds)
            for holds, found in alike.items()
            for pattern, members in grouped(path for path, _ in found)
        ]
        groups.sort(key=lambda group: -sum(sizes[number] for number in group[1]))
        yield from (row(indent + path, "", ns, holds) for path, ns, holds in groups[:_GROUPS_SHOWN])
        if rest := [number for _, ns, _ in groups[_GROUPS_SHOWN:] for number in ns]:
            yield row(f"{indent}other paths", "", rest, "")

    rows: list[list[str]] = []
    loose: list[int] = []
    declared = {found.name for found in declarations()}
    for unit in layout.units:
        for field, cells in unit.others.items():
            path, owner = "/".join((*unit.keys, field)), "" if raw else unit.name
            numbers = list(cells.values())
            if unit.name not in declared:
                loose += numbers
            elif list(cells) == [()]:
                rows.append(row(path, owner, numbers, _contents(leaves[numbers[0]], 1)))
            elif cells:
                paths = list(map("/".join, cells))
                rows += [row(path, owner, numbers, ""), *details(paths, numbers, "  ")]
    rows += details(list(map(layout.path, loose)), loose, "")
    title = f"{len(leaves):,} array{'s' * (len(leaves) != 1)}, {show_bytes(sum(sizes))}"
    return Report(title, ["path", "class", "arrays", "bytes", "holds"], rows, _whereabouts(leaves))


def _whereabouts(leaves: Sequence[Any]) -> list[str]:
    """The bytes in each kind of memory of each device, unless all are in one device's own."""
    held: dict[str, dict[int, int]] = collections.defaultdict(collections.Counter)
    shares = collections.Counter(
        (sharding, leaf.shape, leaf.dtype) for leaf in leaves if (sharding := _sharding(leaf))
    )
    for (sharding, shape, dtype), count in shares.items():
        size = count * byte_size(sharding.shard_shape(shape), dtype)
        for device in sharding.device_set:
            held[sharding.memory_kind or "device"][device.id] += size
    if set(held) <= {"device"} and len(held["device"]) < 2:
        return []
    notes = []
    for kind, sizes in sorted(held.items()):
        for size, devices in itertools.groupby(sorted(sizes), sizes.__getitem__):
            first, *rest = devices
            where = f"each of devices {first} to {rest[-1]}" if rest else f"device {first}"
            notes.append(f"{kind} memory holds {show_bytes(size)} for {where}.")
    return notes


def _sharding(leaf: Any) -> Any:
    """An array that was put nowhere lies on a device too."""
    return leaf.sharding if isinstance(leaf, jax.Array) and is_known(leaf) else sharding_of(leaf)


def _contents(leaf: Any, among: int) -> str:
    """The type, and the value of a scalar that is one of a few."""
    kind = kind_of(leaf)
    if is_known(leaf) and among <= _GROUPS_SHOWN and not kind.shape and not is_key(kind.dtype):
        return f"{show_type(leaf)} = {np.asarray(leaf)!s}"
    return show_type(leaf)
