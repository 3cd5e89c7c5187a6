"""A quasi-Newton method, for a loss that is the same at every step."""

from graftax._core.factory.arguments import Rate, Size
from graftax._core.factory.link import member
from graftax._core.factory.recipe import recipe
from graftax._core.factory.stateless import identity
from graftax._core.types import GradientTransformation
from graftax.combinators._chain import chain
from graftax.transforms._lbfgs import scale_by_lbfgs
from graftax.transforms._scale import scale_by_learning_rate
from graftax.transforms._zoom import scale_by_zoom_linesearch

_ZOOM = scale_by_zoom_linesearch(20, initial_guess_strategy="one")


@recipe
def lbfgs(
    learning_rate: Rate | None = None,
    memory_size: Size = 10,
    scale_init_precond: bool = True,
    linesearch: GradientTransformation | None = _ZOOM,
) -> GradientTransformation:
    """Limited-memory BFGS: search along `-H g`, where `H` estimates the inverse Hessian.

    Args:
        learning_rate: Scales the direction ahead of the search.
        memory_size: See `scale_by_lbfgs`.
        scale_init_precond: See `scale_by_lbfgs`.
        linesearch: Chooses the step. It needs `value`, `grad` and `value_fn` as extra arguments.
            With None, the whole step is taken.

    Reference:
        Liu and Nocedal, 1989, "On the limited memory BFGS method for large scale optimization".

    Examples:
        >>> def loss(p):
        ...     return jnp.sum(jnp.array([1.0, 100.0]) * (p - 3) ** 2)
        >>> tx, p = gx.lbfgs(), jnp.zeros(2)
        >>> state = tx.init(p)
        >>> for _ in range(8):
        ...     value, grad = gx.value_and_grad_from_state(loss)(p, state=state)
        ...     updates, state = tx.update(grad, state, p, value=value, grad=grad, value_fn=loss)
        ...     p = gx.apply_updates(p, updates)
        >>> [round(x, 3) for x in p.tolist()]
        [3.0, 3.0]
    """
    if linesearch is not None:
        member(linesearch, "lbfgs: linesearch")
    return chain(
        scale_by_lbfgs(memory_size, scale_init_precond),
        scale_by_learning_rate(1.0 if learning_rate is None else learning_rate),
        identity() if linesearch is None else linesearch,
    )
