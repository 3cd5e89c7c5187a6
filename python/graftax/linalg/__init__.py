"""Iterative linear algebra. The functions are exported at the top level."""
