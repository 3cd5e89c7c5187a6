"""Functions of the weights for `graft`, composed at random from moves."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from graftax._core.types import Params

# Each takes some arrays and its arguments, and gives the arrays that replace them.
_MOVES: dict[str, Callable[..., Sequence[Any]]] = {
    "transpose": lambda x, order: [x.transpose(order)],
    "reshape": lambda x, shape: [x.reshape(shape)],
    "flip": lambda x, axis: [jnp.flip(x, axis)],
    "roll": lambda x, shift, axis: [jnp.roll(x, shift, axis)],
    "take": lambda x, rows, axis: [jnp.take(x, np.array(rows), axis)],
    "index": lambda x, rows, axis: [x[(slice(None),) * axis + (np.array(rows),)]],
    "split": lambda x, at, axis: jnp.split(x, [at], axis),
    "unstack": lambda x, axis: jnp.unstack(x, axis=axis),
    "concatenate": lambda x, y, axis: [jnp.concatenate([x, y], axis)],
    "stack": lambda x, y, axis: [jnp.stack([x, y], axis)],
    "swap_row": lambda x, y, row: [x.at[row].set(y[row]), y.at[row].set(x[row])],
    "swap_where": lambda x, y, mask: [jnp.where(mask, x, y), jnp.where(mask, y, x)],
    "copy": lambda x: [x, x],
    "repeat": lambda x, axis: [jnp.repeat(x, 2, axis)],
    "tile": lambda x: [jnp.tile(x, 2)],
    "delete": lambda x, row, axis: [jnp.delete(x, row, axis)],
}


class _Move(NamedTuple):
    name: str
    places: tuple[int, ...]
    arguments: tuple[Any, ...]

    def __call__(self, arrays: list[Any]) -> list[Any]:
        made = _MOVES[self.name](*(arrays[place] for place in self.places), *self.arguments)
        return [*(x for place, x in enumerate(arrays) if place not in self.places), *made]


@dataclasses.dataclass(frozen=True)
class Moves:
    """A function from any tree of the right shapes to a flat dict. It prints what it does."""

    moves: tuple[_Move, ...]

    def __call__(self, params: Params) -> dict[str, Any]:
        """The weights after the moves."""
        arrays = jax.tree.leaves(params)
        for move in self.moves:
            arrays = move(arrays)
        return {f"w{place}": x for place, x in enumerate(arrays)}


def draw_function(
    draw: Callable[..., Any], st: Any, params: Params, most: int, one_to_one: bool
) -> Moves:
    """Draw up to `most` moves, each of which fits the arrays that those before it leave."""
    arrays, moves = jax.tree.leaves(params), []
    for _ in range(draw(st.integers(1, most))):
        place = draw(st.integers(0, len(arrays) - 1))
        moves.append(draw(st.sampled_from(_options(draw, st, arrays, place, one_to_one))))
        arrays = jax.eval_shape(lambda xs: moves[-1](xs), arrays)
    return Moves(tuple(moves))


def _options(
    draw: Callable[..., Any], st: Any, arrays: list[Any], place: int, one_to_one: bool
) -> list[_Move]:
    shape = tuple(arrays[place].shape)
    options: list[tuple[Any, ...]] = [("reshape", (1, *shape)), ("reshape", (-1,))]
    pairs: list[tuple[Any, ...]] = [("stack", draw(st.integers(0, len(shape))))]
    options += [] if one_to_one else [("copy",), ("tile",)]
    if shape and all(shape):
        axis = draw(st.integers(0, len(shape) - 1))
        size, order = shape[axis], tuple(draw(st.permutations(range(shape[axis]))))
        options += [("transpose", tuple(draw(st.permutations(range(len(shape))))))]
        options += [("reshape", shape[::-1]), ("flip", axis), ("roll", order[0], axis)]
        options += [("take", order, axis), ("index", order, axis), ("unstack", axis)]
        options += [("split", max(order[0], 1), axis)] * (size > 1)
        mask = np.arange(np.prod(shape)).reshape(shape) % 3 == 0
        pairs += [("concatenate", axis), ("swap_row", -1), ("swap_where", mask)]
        if not one_to_one:
            options += [("repeat", axis), ("take", (*order[1:], order[-1]), axis)]
            options += [("delete", order[0], axis)] * (size > 1)
    alike = [i for i, x in enumerate(arrays) if i != place and x.shape == shape]
    found = [_Move(name, (place,), tuple(rest)) for name, *rest in options]
    return found + [
        _Move(name, (place, i), tuple(rest)) for i in alike[:2] for name, *rest in pairs
    ]
