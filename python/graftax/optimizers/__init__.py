"""Whole optimizers: chains of transformations that end in a step downhill."""
