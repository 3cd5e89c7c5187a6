"""Run a function on a large batch a few examples at a time, to bound its memory.

Of `n` microbatches, number `i` holds the examples `i, i + n, i + 2n, ...`. So if the batch is
sharded over devices, every microbatch is too, and no example moves.
"""

from graftax.microbatching._accumulators import AccumulationType, Accumulator
from graftax.microbatching._loop import reshape_batch_axis
from graftax.microbatching._wrappers import micro_grad, micro_vmap, microbatch

__all__ = [
    "AccumulationType",
    "Accumulator",
    "micro_grad",
    "micro_vmap",
    "microbatch",
    "reshape_batch_axis",
]
