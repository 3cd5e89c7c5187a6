"""Microbatched forms of a function, of its `vmap` and of its per-example gradient."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from graftax._core.factory.arguments import Size, check
from graftax._core.types import PyTree
from graftax.microbatching._accumulators import AccumulationType, check_accumulators, resolve
from graftax.microbatching._arguments import (
    axes_of_leaves,
    by_position,
    position,
    positional_names,
    several,
)
from graftax.microbatching._loop import accumulate


class Aux(NamedTuple):
    """What `micro_grad` gives for each example, along the first axis.

    Attributes:
        values: The function's value.
        metrics: The result of `metrics_fn`.
        aux: The function's second result if `has_aux`, and else None.
    """

    values: Any
    metrics: Any
    aux: Any


def _check(name: str, microbatch_size: int | None, accumulator: PyTree) -> None:
    if microbatch_size is not None:
        check(Size, name, microbatch_size=microbatch_size)
    check_accumulators(name, accumulator)


def microbatch(
    fun: Callable[..., PyTree],
    argnums: int | Sequence[int],
    microbatch_size: int | None,
    accumulator: PyTree = AccumulationType.SUM,
    *,
    argnames: str | Sequence[str] = (),
    in_axes: int | Sequence[int] = 0,
    num_real_microbatches: ArrayLike | None = None,
) -> Callable[..., PyTree]:
    """Return a function that calls `fun` on one microbatch after another, and joins the results.

    Args:
        fun: A function of a batch.
        argnums: The positions of the arguments that hold the batch. Each may be a tree.
        microbatch_size: The examples in one call, which must divide the batch. With None, `fun`
            itself is returned.
        accumulator: An `AccumulationType` or `Accumulator`, or a prefix tree of the result that
            holds them.
        argnames: The names of further such arguments.
        in_axes: The batch axis, or one for each of `argnums` and then of `argnames`.
        num_real_microbatches: Run only the first so many. It may be traced, at the price of
            reverse-mode differentiation through the loop.

    Examples:
        >>> loss = lambda w, batch: jnp.sum(w * batch)
        >>> float(gx.microbatch(jax.grad(loss), 1, 2)(1.0, jnp.arange(6.0)))
        15.0
    """
    _check("microbatch", microbatch_size, accumulator)
    if microbatch_size is None:
        return fun
    keys, names = several(argnums) + several(argnames), positional_names(fun)
    count = len(keys)
    axes = (in_axes,) * count if isinstance(in_axes, int) else tuple(in_axes)
    if len(axes) != count:
        raise ValueError(
            f"microbatch: in_axes has {len(axes)} entries, but argnums and argnames have {count}."
        )

    @functools.wraps(fun, updated=())
    def microbatched(*args: Any, **kwargs: Any) -> PyTree:
        args, kwargs = by_position(names, args, kwargs)
        # Only the batch is flattened, so that other arguments arrive as the very same objects.
        batch: dict[str, Any] = {"args": {}, "kwargs": {}}
        batch_axes: dict[str, Any] = {"args": {}, "kwargs": {}}
        for key, axis in zip(keys, axes, strict=True):
            if key in kwargs:
                batch["kwargs"][key], batch_axes["kwargs"][key] = kwargs[key], axis
            else:
                i = position("microbatch", key, names, args)
                batch["args"][i], batch_axes["args"][i] = args[i], axis

        def call(part: Mapping[str, Any]) -> PyTree:
            given = [part["args"].get(i, arg) for i, arg in enumerate(args)]
            return fun(*given, **{**kwargs, **part["kwargs"]})

        return accumulate(
            "microbatch",
            call,
            batch,
            axes_of_leaves("microbatch", batch_axes, batch),
            int(microbatch_size),
            accumulator,
            num_real_microbatches,
            per_example=False,
        )

    return microbatched


def micro_vmap(
    fun: Callable[..., PyTree],
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    *,
    microbatch_size: int | None = None,
    vmap_fn: Callable[..., Any] = jax.vmap,
    accumulator: PyTree = AccumulationType.CONCAT,
    num_real_microbatches: ArrayLike | None = None,
) -> Callable[..., PyTree]:
    """Return `jax.vmap(fun)`, run a microbatch at a time, with its results stacked or reduced.

    Args:
        fun: A function of one example.
        in_axes: As in `jax.vmap`. Keyword arguments past its end are mapped along axis 0.
        out_axes: Must be 0.
        microbatch_size: The examples to map at once. With None, all of them.
        vmap_fn: Called as `vmap_fn(fun, in_axes, out_axes)`.
        accumulator: How to join the examples' results. See `microbatch`.
        num_real_microbatches: Run only the first so many, if there is a `microbatch_size`.

    Examples:
        >>> gx.microbatching.micro_vmap(jnp.square, microbatch_size=2)(jnp.arange(4))
        Array([0, 1, 4, 9], dtype=int32)
    """
    _check("micro_vmap", microbatch_size, accumulator)
    if out_axes != 0:
        raise NotImplementedError("micro_vmap: out_axes must be 0. Move the result's axis instead.")
    names = positional_names(fun)[: len(in_axes) if isinstance(in_axes, Sequence) else None]

    @functools.wraps(fun, updated=())
    def mapped(*args: Any, **kwargs: Any) -> PyTree:
        args, kwargs = by_position(names, args, kwargs)
        axes = tuple(in_axes) if isinstance(in_axes, Sequence) else (in_axes,) * len(args)
        options = microbatch_size, accumulator, num_real_microbatches
        return _map("micro_vmap", vmap_fn(fun, axes, 0), axes, args, kwargs, *options)

    return mapped


def _map(
    name: str,
    mapped: Callable[..., PyTree],
    axes: tuple[Any, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    size: int | None,
    accumulator: PyTree,
    real: ArrayLike | None,
) -> PyTree:
    """Join the results of a vmapped function over all examples."""
    if size is None:
        results = mapped(*args, **kwargs)
        return resolve(name, accumulator, results, None).aggregate(results)
    arguments = {"args": args, "kwargs": kwargs}
    return accumulate(
        name,
        lambda part: mapped(*part["args"], **part["kwargs"]),
        arguments,
        axes_of_leaves(name, {"args": axes, "kwargs": 0}, arguments),
        int(size),
        accumulator,
        real,
        per_example=True,
    )


def _unchanged(gradient: PyTree) -> PyTree:
    return gradient


def _nothing(gradient: PyTree) -> None:
    return None


def micro_grad(
    fun: Callable[..., Any],
    has_aux: bool = False,
    argnums: int | Sequence[int] = 0,
    *,
    batch_argnums: int | Sequence[int] = 1,
    keep_batch_dim: bool = True,
    microbatch_size: int | None = None,
    accumulator: PyTree = AccumulationType.SUM,
    transform_fn: Callable[[PyTree], PyTree] = _unchanged,
    metrics_fn: Callable[[PyTree], PyTree] = _nothing,
    num_real_microbatches: ArrayLike | None = None,
) -> Callable[..., tuple[PyTree, Aux]]:
    """Return a function that takes each example's gradient, transforms it, and joins them all.

    It returns the joined gradient, and a NamedTuple with each example's `values`, `metrics` and
    `aux`.

    Args:
        fun: The loss.
        has_aux: `fun` returns a pair, of which the loss is the first.
        argnums: The arguments to differentiate by.
        batch_argnums: The arguments that hold the batch, along their first axis. So do the
            keyword arguments that come after all of these and of `argnums`.
        keep_batch_dim: `fun` gets `batch_argnums` as a batch of one, and not as a bare example.
        microbatch_size: The gradients to hold at once. With None, all of them.
        accumulator: How to join the gradients. See `microbatch`.
        transform_fn: Applied to each example's gradient, for instance to clip it.
        metrics_fn: Measures each example's gradient, before `transform_fn`.
        num_real_microbatches: Run only the first so many, if there is a `microbatch_size`.

    Examples:
        >>> loss = lambda w, batch: jnp.sum(w * batch)
        >>> clipped = gx.microbatching.micro_grad(
        ...     loss, microbatch_size=2, transform_fn=lambda g: jnp.minimum(g, 2.0)
        ... )
        >>> gradient, examples = clipped(1.0, jnp.arange(4.0))
        >>> float(gradient), examples.values.tolist()
        (5.0, [0.0, 1.0, 2.0, 3.0])
    """
    _check("micro_grad", microbatch_size, accumulator)
    value_and_grad = jax.value_and_grad(fun, argnums, has_aux)
    names = positional_names(fun)[: max(several(argnums) + several(batch_argnums)) + 1]
    options = microbatch_size, (accumulator, AccumulationType.CONCAT), num_real_microbatches

    def gradients(*args: Any, **kwargs: Any) -> tuple[PyTree, Aux]:
        args, kwargs = by_position(names, args, kwargs)
        batched = [position("micro_grad", i, names, args) for i in several(batch_argnums)]

        def of_example(*example: Any, **keywords: Any) -> tuple[PyTree, Aux]:
            given = list(example)
            for i in set(batched) if keep_batch_dim else ():
                given[i] = jax.tree.map(lambda x: jnp.expand_dims(x, 0), given[i])
            result, gradient = value_and_grad(*given, **keywords)
            value, aux = result if has_aux else (result, None)
            return transform_fn(gradient), Aux(value, metrics_fn(gradient), aux)

        axes = tuple(0 if i in batched else None for i in range(len(args)))
        joined, aux = _map("micro_grad", jax.vmap(of_example, axes), axes, args, kwargs, *options)
        return joined, aux

    return gradients
