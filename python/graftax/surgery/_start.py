"""What `tx.init` would give, traced once, and computed only where it is needed."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from graftax._core.components import Keys, components
from graftax._core.fill import quietly
from graftax._core.jaxprs import needed_by
from graftax._core.link import member
from graftax._core.resharding import NO_MESH
from graftax._core.types import OptState, Params
from graftax._core.variants import listening
from graftax.surgery._errors import SurgeryError
from graftax.surgery._placement import named_sharding


class Start:
    """The first state of `tx` for `params`.

    With `shapes_only`, shardings are ignored, and `compute` is not for parameters on a mesh.

    Attributes:
        state: Its shapes and dtypes.
        variants: The name of each variant in it, by its place. See `_core.variants`.
    """

    def __init__(
        self, tx: Any, params: Params, name: str = "tx", *, shapes_only: bool = False
    ) -> None:
        init = member(tx, name).init
        self.state: OptState
        self.variants: dict[Keys, str] = {}

        def first_state(params: Params) -> OptState:
            with quietly(), listening() as heard:
                state = init(params)
            names = {id(made): variant for made, variant in heard}
            for found in components(state) if names else ():
                if id(found.state) in names:
                    self.variants[found.keys] = names[id(found.state)]
            return state

        params = jax.tree.map(unplaced, params) if shapes_only else params
        with jax.sharding.use_abstract_mesh(NO_MESH) if shapes_only else contextlib.nullcontext():
            self._traced, self.state = jax.make_jaxpr(first_state, return_shape=True)(params)

    def compute(self, numbers: Sequence[int], params: Params) -> list[jax.Array]:
        """The leaves with those numbers, each in a buffer of its own."""
        whole, given = self._traced.jaxpr, jax.tree.leaves(params)
        outputs = [whole.outvars[number] for number in numbers]
        equations, live = needed_by(whole, outputs)
        inputs = [(v, x) for v, x in zip(whole.invars, given, strict=True) if id(v) in live]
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
        values = jaxpr_as_fun(ClosedJaxpr(part, self._traced.consts))(*(x for _, x in inputs))
        seen = {*map(id, self._traced.consts), *(id(x) for _, x in inputs)}
        results = []
        for value in values:
            results.append(jnp.copy(value) if id(value) in seen else jnp.asarray(value))
            seen.add(id(value))
        return results


def unplaced(leaf: Any) -> Any:
    """The shape and type of a leaf that is on a mesh. Any other stays as it is."""
    if named_sharding(leaf) is None:
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type)
