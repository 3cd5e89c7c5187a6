"""In: a `Program`, and a way to load arrays. Out: the arrays that it computes.

`program` is the data and its evaluation, `ops` the arithmetic that it may name, and `memory` runs
it on a state in memory, on one device or a mesh.
"""
