"""Small functions of the top level that are neither transformations nor part of `tree`."""
