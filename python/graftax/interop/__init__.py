"""graftax inside other frameworks. Each function imports its framework when it is called."""

from graftax.interop._nnx import migrate_nnx

__all__ = ["migrate_nnx"]
