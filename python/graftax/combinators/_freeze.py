"""Hold some parameters still."""

from graftax._core.factory.link import member
from graftax._core.factory.masks import Marked, restrict
from graftax._core.factory.recipe import recipe
from graftax._core.factory.stateless import set_to_zero
from graftax._core.types import GradientTransformation, MaskOrFn, PyTree
from graftax.combinators._partition import partition


@recipe
def freeze(mask: MaskOrFn) -> GradientTransformation:
    """Return zeros where `mask` is true, and pass the other updates on.

    Put it last in a chain: weight decay after it would still move the frozen parameters.

    Args:
        mask: A tree of bools, a prefix of one, or a function from the parameters to either.

    Examples:
        >>> grads = {"body": jnp.ones(()), "head": jnp.ones(())}
        >>> tx = gx.freeze({"body": True, "head": False})
        >>> jax.tree.map(float, tx.update(grads, tx.init(grads))[0])
        {'body': 0.0, 'head': 1.0}
    """
    return restrict("the mask", member(set_to_zero(), "freeze"), mask)


@recipe
def selective_transform(
    optimizer: GradientTransformation, *, freeze_mask: MaskOrFn
) -> GradientTransformation:
    """Train with `optimizer`, except where `freeze_mask` is true. Those parameters have no state.

    It is a `partition` with the labels "train" and "freeze".

    Args:
        optimizer: The optimizer.
        freeze_mask: A tree of bools, a prefix of one, or a function from the parameters to either.

    Examples:
        >>> grads = {"body": jnp.ones(()), "head": jnp.ones(())}
        >>> tx = gx.selective_transform(gx.sgd(0.5), freeze_mask={"body": True, "head": False})
        >>> jax.tree.map(float, tx.update(grads, tx.init(grads))[0])
        {'body': 0.0, 'head': -0.5}
    """
    member(optimizer, "selective_transform: optimizer")

    def labels(tree: PyTree) -> PyTree:
        marked = Marked("freeze_mask", freeze_mask, tree)
        names = {True: "freeze", False: "train", None: None}
        return marked.tree([names[flag] for flag in marked.flags()])

    return partition({"train": optimizer, "freeze": set_to_zero()}, labels)
