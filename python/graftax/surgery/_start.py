"""What `tx.init` would give, traced once, and computed only where it is needed."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from graftax._core.align import structure_of
from graftax._core.factory.link import member
from graftax._core.factory.variants import listening
from graftax._core.jaxprs import needed_by
from graftax._core.kernel.resharding import NO_MESH
from graftax._core.state.components import Keys, components
from graftax._core.state.fill import quietly
from graftax._core.types import OptState, Params, PyTree
from graftax.surgery._errors import SurgeryError
from graftax.surgery._model import dtype_of, is_weak, shape
from graftax.surgery._placement import named_sharding


class _Trace(NamedTuple):
    """A traced `init`, the output that gives each leaf of the state, and the state's types."""

    closed: ClosedJaxpr
    places: list[int]
    state: OptState

    def part(self, numbers: Sequence[int]) -> tuple[list[Any], list[Any], set[int]]:
        outputs = [self.closed.jaxpr.outvars[self.places[number]] for number in numbers]
        return outputs, *needed_by(self.closed.jaxpr, outputs)


class Start:
    """The first state of `tx` for `params`.

    With `shapes_only`, shardings are ignored, and `compute` is not for parameters on a mesh.

    Attributes:
        state: Its shapes and dtypes.
        variants: The name of each variant in it, by its place. See `_core.factory.variants`.
    """

    def __init__(
        self, tx: Any, params: Params, name: str = "tx", *, shapes_only: bool = False
    ) -> None:
        self._init = member(tx, name).init
        self.variants: dict[Keys, str] = {}
        params = jax.tree.map(unplaced, params) if shapes_only else params
        # Tracing costs much for each argument, and shapes are the same if like leaves share one.
        kinds = [(shape(leaf), dtype_of(leaf), is_weak(leaf)) for leaf in jax.tree.leaves(params)]
        with jax.sharding.use_abstract_mesh(NO_MESH) if shapes_only else contextlib.nullcontext():
            self._shared = self._trace(params, kinds)
        self.state: OptState = self._shared.state

    def _trace(self, params: Params, kinds: Sequence[Hashable]) -> _Trace:
        """Trace `init`, with one argument for each distinct entry of `kinds`."""
        examples = dict(zip(kinds, jax.tree.leaves(params), strict=True))
        numbered: list[PyTree] = []

        def first_state(arguments: list[Any]) -> list[Any]:
            leaves = map(dict(zip(examples, arguments, strict=True)).get, kinds)
            with quietly(), listening() as heard:
                state = self._init(structure_of(params).unflatten(leaves))
            names = {id(made): variant for made, variant in heard}
            for found in components(state) if names else ():
                if variant := names.get(id(getattr(found.state, "count", None))):
                    self.variants[found.keys] = variant
            distinct = {id(leaf): leaf for leaf in jax.tree.leaves(state)}
            places = {key: place for place, key in enumerate(distinct)}
            numbered.append(jax.tree.map(lambda leaf: places[id(leaf)], state))
            return list(distinct.values())

        jaxpr, types = jax.make_jaxpr(first_state, return_shape=True)(list(examples.values()))
        return _Trace(
            jaxpr, jax.tree.leaves(numbered), jax.tree.map(types.__getitem__, numbered[0])
        )

    def compute(self, numbers: Sequence[int], params: Params) -> list[jax.Array]:
        """The leaves with those numbers, each in a buffer of its own."""
        traced, given = self._shared, jax.tree.leaves(params)
        outputs, equations, live = traced.part(numbers)
        if not live.isdisjoint(map(id, traced.closed.jaxpr.invars)):
            # These start from the parameters' values, so each needs its own.
            traced = self._trace(params, range(len(given)))
            outputs, equations, live = traced.part(numbers)
        whole, consts = traced.closed.jaxpr, traced.closed.consts
        inputs = [(v, x) for v, x in zip(whole.invars, given, strict=False) if id(v) in live]
        if any(isinstance(x, jax.ShapeDtypeStruct) for _, x in inputs):
            raise SurgeryError(
                "This optimizer starts new state from the parameters' values, but the plan has "
                "only their shapes. Call plan.apply(state, new_params) with the arrays."
            )
        part = whole.replace(
            invars=[v for v, _ in inputs],
            outvars=outputs,
            eqns=equations,
            debug_info=whole.debug_info._replace(arg_names=None, result_paths=None),
        )
        values = jaxpr_as_fun(ClosedJaxpr(part, consts))(*(x for _, x in inputs))
        seen = {*map(id, consts), *(id(x) for _, x in inputs)}
        results = []
        for value in values:
            results.append(jnp.copy(value) if id(value) in seen else jnp.asarray(value))
            seen.add(id(value))
        return results


def unplaced(leaf: Any) -> Any:
    """The shape and type of a leaf that is on a mesh. Any other stays as it is."""
    if named_sharding(leaf) is None:
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=is_weak(leaf))
