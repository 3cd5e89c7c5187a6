"""Make a transformation from a state class and a formula for one leaf."""

from collections.abc import Callable, Mapping
from typing import Any

from graftax._core.age import births
from graftax._core.fill import zero_count
from graftax._core.leafwise import Kernel
from graftax._core.numerics import safe_increment
from graftax._core.types import GradientTransformation, OptState, Params, PyTree, Updates


def from_kernel(
    kernel: Kernel,
    cls: Any,
    start: Callable[[Params], Mapping[str, PyTree]],
    options: Callable[[Any], Mapping[str, Any]],
) -> GradientTransformation:
    """The transformation whose state is a `cls`, and whose update is one call of `kernel`.

    The kernel's arguments and results are matched to the state's fields by name. It gets None for
    a slot that `cls` lacks. The fields `count` and `born` are looked after here.

    Args:
        kernel: The formula. Its first result is the update.
        cls: A NamedTuple of slots, with or without those two fields.
        start: Gives the first value of each slot, from the parameters.
        options: Gives the kernel's keyword arguments, from the count that includes this update,
            or from None if there is no count.
    """
    counted = "count" in cls._fields

    def init(params: Params) -> OptState:
        count = {"count": zero_count()} if counted else {}
        born = {"born": births(params)} if "born" in cls._fields else {}
        return cls(**count, **start(params), **born)

    def step(updates: Updates, state: OptState, params: Params) -> tuple[Updates, OptState]:
        fields = state._asdict()
        if counted:
            fields["count"] = safe_increment(state.count)
        trees = (params if name == "p" else fields.get(name) for name in kernel.inputs[1:])
        updates, *slots = kernel(updates, *trees, **options(fields.get("count")))
        fields.update(zip(kernel.results[1:], slots, strict=True))
        return updates, cls(*map(fields.get, cls._fields))

    def step_without_params(updates: Updates, state: OptState) -> tuple[Updates, OptState]:
        return step(updates, state, None)

    update: Any = step if "p" in kernel.inputs else step_without_params
    update.__annotations__["state"] = cls
    return GradientTransformation(init, update)
