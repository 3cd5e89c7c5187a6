"""Find the batch among a call's arguments, whether they came by position or by keyword."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from graftax._core.align import Columns
from graftax._core.types import PyTree


def positional_names(fun: Callable[..., Any]) -> list[str]:
    """The names of the parameters that `fun` takes by position, as far as it tells."""
    try:
        parameters = inspect.signature(fun).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]


def by_position(
    names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call, with those of the leading parameters `names` that can be, by position."""
    kwargs = dict(kwargs)
    while len(args) < len(names) and names[len(args)] in kwargs:
        args += (kwargs.pop(names[len(args)]),)
    return args, kwargs


def several(value: Any) -> tuple[Any, ...]:
    """One number or name, or a sequence of them, as a tuple."""
    return (value,) if isinstance(value, int | str) else tuple(value)


def position(caller: str, key: int | str, names: Sequence[str], args: Sequence[Any]) -> int:
    """Where the argument with that number or name is among `args`."""
    if key in names[: len(args)]:
        return names.index(key)
    if isinstance(key, int) and -len(args) <= key < len(args):
        return key % len(args)
    raise TypeError(
        f"{caller}: argument {key!r} holds the batch, but the call does not have it. Pass it by "
        f"{'position' if isinstance(key, int) else 'keyword'}."
    )


def axes_of_leaves(caller: str, in_axes: PyTree, arguments: PyTree) -> list[int | None]:
    """The batch axis of each leaf, from a prefix tree of axes."""
    axes = Columns("in_axes", in_axes)
    try:
        pieces = axes.structure.flatten_up_to(arguments)
    except (ValueError, TypeError):
        raise ValueError(
            f"{caller}: in_axes must be one axis, or have an entry for each positional argument, "
            "within that argument's containers."
        ) from None
    pairs = zip(axes.leaves, pieces, strict=True)
    return [axis for axis, piece in pairs for _ in jax.tree.leaves(piece)]
