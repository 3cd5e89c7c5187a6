import jax

from support.catalog import SCHEDULE, Case, call, matrices


def with_twins(lib, tree):
    """Each leaf has another of its shape, so that there is something to stack."""
    return {**tree, "twins": [leaf + 1 for leaf in jax.tree.leaves(tree)]}


ADAMW = call("adamw", SCHEDULE, mask=matrices)

CASES = [
    Case(
        call("packed", call("chain", call("clip_by_global_norm", 1.0), ADAMW)),
        prepare=with_twins,
        own=True,
    ),
]
