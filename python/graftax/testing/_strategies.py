"""Hypothesis strategies for parameters, optimizers and changes of a model."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from graftax import surgery
from graftax._core.extras import require
from graftax._core.state.components import Keys
from graftax._core.state.raw import nested
from graftax._core.types import GradientTransformation, Params
from graftax._native import leaves_with_keys
from graftax.surgery.change.edits import Edit
from graftax.testing._functions import draw_function
from graftax.testing._optimizers import draw_optimizer

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def _hypothesis() -> Any:
    return require("hypothesis.strategies", extra="testing", needed_by="gx.testing's strategies")


def _strategy(build: Callable[[Callable[..., Any], Any], Any]) -> "SearchStrategy[Any]":
    st = _hypothesis()
    strategy: SearchStrategy[Any] = st.composite(lambda draw: build(draw, st))()
    return strategy


def _random(seed: int, shape: Sequence[int], dtype: Any) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def param_trees(
    *,
    max_leaves: int = 4,
    sizes: Sequence[int] = (1, 2, 3, 4),
    dtypes: Sequence[Any] = (np.float32,),
) -> "SearchStrategy[Params]":
    """A strategy for a dict of nested dicts, lists and tuples of random arrays, of rank 0 to 3.

    Args:
        max_leaves: The most arrays in a tree. There is at least one.
        sizes: The lengths that an axis may have.
        dtypes: The dtypes that an array may have.
    """

    def build(draw: Callable[..., Any], st: Any) -> Params:
        shapes = st.lists(st.sampled_from(sizes), max_size=3)
        arrays = st.builds(_random, st.integers(0, 2**16), shapes, st.sampled_from(dtypes))
        # Two of these are also names of state fields, which lookup and surgery must tell apart.
        names = st.sampled_from(["kernel", "bias", "layer_0", "layer_1", "count", "mu"])

        def tree(leaves: int, kinds: Sequence[Any]) -> Any:
            kind = draw(st.sampled_from(kinds))
            if kind is None:
                return draw(arrays)
            keys = draw(st.lists(names, min_size=1, max_size=leaves, unique=True))
            deeper = [None, None, None, dict, list, tuple] if len(kinds) == 1 else [None] * 2
            items = [tree(leaves // len(keys), deeper) for _ in keys]
            return dict(zip(keys, items, strict=True)) if kind is dict else kind(items)

        return tree(max_leaves, [dict])

    return _strategy(build)


def optimizers() -> "SearchStrategy[GradientTransformation]":
    """A strategy for graftax's optimizers, plain or wrapped, that fit any tree of float arrays.

    Their `update` needs the parameters, and no extra argument.
    """
    return _strategy(draw_optimizer)


class Change(NamedTuple):
    """A changed model: pass `gx.migrate(tx, state, params, change.new_params, *change.edits)`."""

    new_params: Params
    edits: tuple[Edit, ...]


def edits(params: Params, *, max_edits: int = 3) -> "SearchStrategy[Change]":
    """A strategy for a `Change` of `params`: new parameters, and the edits that lead to them.

    It draws every edit of the parameters, and new parameters too. The result is nested dicts, in
    which kept entries have their old values.

    Args:
        params: A tree with at least one array, below its root.
        max_edits: The most changes in a row.
    """
    keys, leaves = leaves_with_keys(params)
    if not leaves or () in keys:
        raise ValueError("edits: params must be a container with at least one array.")

    def build(draw: Callable[..., Any], st: Any) -> Change:
        editor = _Editor(dict(zip(keys, leaves, strict=True)), draw, st)
        for _ in range(draw(st.integers(1, max_edits))):
            editor.change()
        return Change(nested(list(editor.arrays), list(editor.arrays.values())), tuple(editor.made))

    return _strategy(build)


def functions(
    params: Params, *, max_moves: int = 3, one_to_one: bool = False
) -> "SearchStrategy[Callable[[Params], Params]]":
    """A strategy for a function that `graft` can follow, made of moves of the weights.

    It transposes, reshapes, permutes, splits, stacks and swaps them, and returns a flat dict. So
    under an elementwise optimizer, a run that is grafted midway must equal its twin, which starts
    from `function(params)`.

    Args:
        params: A tree with at least one array.
        max_moves: The most moves in a row.
        one_to_one: No weight is copied or left out.
    """
    if not jax.tree.leaves(params):
        raise ValueError("functions: params must have at least one array.")
    return _strategy(lambda draw, st: draw_function(draw, st, params, max_moves, one_to_one))


class _Editor:
    """Makes one change after another, to the arrays and as an edit."""

    def __init__(self, arrays: dict[Keys, Any], draw: Callable[..., Any], st: Any) -> None:
        self.arrays, self._draw, self._st = arrays, draw, st
        self.made: list[Edit] = []
        self._taken = {keys[0].partition("_")[0] for keys in arrays}
        # An added parameter is unknown to later edits, and a resized one's shape is not yet.
        self._known = list(arrays)

    def change(self) -> None:
        kinds: list[Callable[[Keys], None]] = [self._add]
        keys = self._pick(self._known) if self._known else next(iter(self.arrays))
        if self._known:
            kinds += [self._rename, self._copy, self._reset, self._stack]
            kinds += [self._drop] * (len(self.arrays) > 1)
            if self.arrays[keys].ndim and self.arrays[keys].size:
                kinds += [self._resize, self._take, self._reset_rows, self._unstack]
        self._pick(kinds)(keys)

    def _pick(self, options: Sequence[Any]) -> Any:
        return options[self._draw(self._st.integers(0, len(options) - 1))]

    def _name(self) -> str:
        name = next(f"new{i}" for i in range(len(self._taken) + 1) if f"new{i}" not in self._taken)
        self._taken.add(name)
        return name

    def _fresh(self, keys: Keys, shape: Sequence[int]) -> jax.Array:
        return _random(len(self.made), shape, self.arrays[keys].dtype)

    def _put(self, name: str, array: Any) -> None:
        self.arrays[name,] = array
        self._known.append((name,))

    def _pop(self, keys: Keys) -> Any:
        self._known.remove(keys)
        return self.arrays.pop(keys)

    def _add(self, keys: Keys) -> None:
        self.arrays[self._name(),] = self._fresh(keys, self.arrays[keys].shape)

    def _rename(self, keys: Keys, name: str | None = None) -> None:
        name = name or self._name()
        self._put(name, self._pop(keys))
        self.made.append(surgery.Rename(keys, name))

    def _copy(self, keys: Keys, name: str | None = None) -> None:
        name = name or self._name()
        self._put(name, jnp.copy(self.arrays[keys]))
        self.made.append(surgery.Copy(keys, name))

    def _drop(self, keys: Keys) -> None:
        self._pop(keys)
        self.made.append(surgery.Drop(keys))

    def _reset(self, keys: Keys) -> None:
        self.made.append(surgery.Reset(keys))

    def _reset_rows(self, keys: Keys) -> None:
        self.made.append(surgery.Reset(keys, [self._pick(range(len(self.arrays[keys])))]))

    def _resize(self, keys: Keys) -> None:
        old = self.arrays[keys]
        shape = [max(size + self._pick([0, 1, 2, -1]), 1) for size in old.shape]
        kept = tuple(slice(min(sizes)) for sizes in zip(shape, old.shape, strict=True))
        self.arrays[keys] = self._fresh(keys, shape).at[kept].set(old[kept])
        self._known.remove(keys)
        self.made.append(surgery.Resize(keys))

    def _take(self, keys: Keys) -> None:
        old = self.arrays[keys]
        axis, st = self._pick(range(old.ndim)), self._st
        indices = self._draw(st.lists(st.integers(-1, old.shape[axis] - 1), min_size=1, max_size=4))
        fresh = self._fresh(keys, (*old.shape[:axis], 1, *old.shape[axis + 1 :]))
        self.arrays[keys] = jnp.concatenate([old, fresh], axis).take(np.array(indices), axis)
        self.made.append(surgery.Take(keys, indices, axis))

    def _stack(self, keys: Keys) -> None:
        name = self._name()
        self._copy(keys, f"{name}_1")
        self._rename(keys, f"{name}_0")
        self._put(name, jnp.stack([self._pop((f"{name}_{i}",)) for i in range(2)]))
        self.made.append(surgery.Stack(f"{name}_*", name))

    def _unstack(self, keys: Keys) -> None:
        name = self._name()
        for i, layer in enumerate(self._pop(keys)):
            self._put(f"{name}_{i}", layer)
        self.made.append(surgery.Unstack(keys, f"{name}_*"))
