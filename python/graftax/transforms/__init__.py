"""Single steps of processing, to be joined with `chain`.

A module holds one family: each factory, beside its state class and its formula for one leaf.
"""
