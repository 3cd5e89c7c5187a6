"""Optimizers from recent research, under the names that `optax.contrib` gives them."""

__all__: list[str] = []
