"""What `store_state` saves, and what it costs in time and in temporary memory."""

import graftax
from harness import Row, duration, interleave, median_ratio
from step import clipped_adamw
from workloads import Stepper, blocks, layers, size_in_bytes

MODELS = {
    "24M parameters in 100 leaves": lambda: layers(100, (480, 500)),
    "19M in a transformer's shapes": lambda: blocks(40, 512),
}


def stored_rows(model, params):
    tx = clipped_adamw(graftax)
    plain = Stepper(graftax, tx, params)
    for dtype in "int8", "bfloat16":
        stored = Stepper(graftax, graftax.store_state(tx, dtype), params)
        before, after = interleave(plain, stored)
        detail = (
            f"a step takes {median_ratio(after, before):.2g}x as long as in float32, "
            f"{duration(after)}; temporaries {stored.temporaries():.0f}%"
        )
        size = 4 * size_in_bytes(stored.carry[1]) / size_in_bytes(params)
        work = f"clip + adamw in {dtype}, {model}: state a parameter"
        yield Row(work, size, " bytes", detail, at_most=2.2 if dtype == "int8" else None)


def rows():
    for model, make in MODELS.items():
        yield from stored_rows(model, make())
