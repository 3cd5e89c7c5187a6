"""In: edits and functions. Out: a `Change`, which says where each new weight comes from.

Nothing here knows of optimizers. `nodes` is the language, and `regions` works out what an
expression reads. `lower` applies `edits` in order, and has `trace` turn a function into nodes.
"""
