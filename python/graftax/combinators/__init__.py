"""Transformations made of other transformations, graftax's or anyone's."""
