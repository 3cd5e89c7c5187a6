"""Run the contract's clauses on one transformation."""

from collections.abc import Callable, Iterable
from typing import Any

from graftax._core.factory.link import member
from graftax._core.types import GradientTransformation, Params, Updates
from graftax.testing import _clauses
from graftax.testing._subject import Loss, Subject, gradients

_CHECKS = {
    2: (_clauses.works_under_jax_transformations, _clauses.is_differentiable),
    3: (_clauses.keeps_the_state_types,),
    4: (_clauses.can_be_donated,),
    5: (_clauses.stays_finite,),
    6: (_clauses.refuses_misfits,),
    8: (_clauses.is_a_value,),
}
_CHAIN_HELPS = " gx.chain(tx) adds the shape checks, and the handling of integer leaves."


class ContractError(AssertionError):
    """A transformation breaks the contract.

    Attributes:
        broken: What went wrong, by the number of the clause.
    """

    def __init__(self, broken: dict[int, str]) -> None:
        super().__init__(broken)
        self.broken = broken

    def __str__(self) -> str:
        return "\n".join(f"Clause {number} is broken. {why}" for number, why in self.broken.items())


def check_transformation(
    tx: GradientTransformation,
    *,
    clauses: Iterable[int] = (2, 3, 4, 5, 6),
    extra_args: Callable[[Loss, Params], dict[str, Any]] | None = None,
) -> None:
    """Train with `tx` on small problems, and raise a `ContractError` for each clause that breaks.

    Args:
        tx: The transformation.
        clauses: Any of 2 (JAX's transformations), 3 (state types), 4 (donation), 5 (finite
            output), 6 (no broadcasting) and 8 (equality and pickling, which closures cannot have).
        extra_args: Gives the keyword arguments of `update`, from the loss function and the
            parameters: `lambda loss, params: {"value": loss(params)}`.

    Examples:
        >>> aliasing = gx.GradientTransformation(lambda p: p, lambda g, state, p=None: (g, state))
        >>> try:
        ...     gx.testing.check_transformation(aliasing, clauses=[4])
        ... except gx.testing.ContractError as error:
        ...     print(list(error.broken))
        [4]
    """
    member(tx, "check_transformation: tx")
    numbers = sorted(clauses)
    if not numbers or set(numbers) - set(_CHECKS):
        raise ValueError(f"check_transformation: clauses must be some of {list(_CHECKS)}.")

    def feed(loss: Loss, params: Params) -> tuple[Updates, dict[str, Any]]:
        return gradients(loss, params)[0], extra_args(loss, params) if extra_args else {}

    subject = Subject(tx if hasattr(tx, "init") else GradientTransformation(*tx), feed)
    broken: dict[int, str] = {}
    cause = None
    for number in numbers:
        for check in _CHECKS[number]:
            try:
                check(subject)
            except Exception as error:
                kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
                hint = _CHAIN_HELPS if number == 6 or "float0" in str(error) else ""
                found = str(error).partition("\n")[0].rstrip(".")[:300]
                broken[number] = f"It asks: {check.__doc__} Found: {kind}{found}.{hint}"
                cause = cause or error
                break
    if broken:
        raise ContractError(broken) from cause
