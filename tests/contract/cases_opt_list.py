"""The ranked list. tests/opt_list pins its numbers."""

from support.catalog import Case, call

CASES = [
    Case(call("opt_list.scale_by_nadamw", nesterov=True, track_age=True), own=True),
    Case(call("opt_list.nadamw_cosine", 0.1, 30, 0.8, 0.9, 1e-3, True, 0.1, 0.01), own=True),
    Case(call("opt_list.optimizer_for_idx", 0, 30), own=True, bad={"idx": 1000}),
]
