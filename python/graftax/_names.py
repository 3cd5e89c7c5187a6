"""Give every exported class and function its public name, which is the one that pickle writes.

So a private module can move. For the pickles of releases that named one, see `_moved`.
"""

import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any


def publish(package: str) -> None:
    """Name all in a package's `__all__`, and in the namespaces listed there, after its place."""
    # An alias comes last, and gives the name only to what is not exported under its own.
    exports = sorted(_exports(sys.modules[package]), key=lambda e: e[2].__qualname__ != e[1])
    for module, name, value in exports:
        if value.__module__.startswith("graftax.") and not _is_namespace(value.__module__):
            value.__module__, value.__qualname__ = module, name


def _is_namespace(module: str) -> bool:
    return "._" not in module and hasattr(sys.modules[module], "__all__")


def _exports(namespace: ModuleType) -> Iterator[tuple[str, str, Any]]:
    members = {name: getattr(namespace, name) for name in namespace.__all__}
    for name, value in members.items():
        if inspect.isclass(value) or inspect.isfunction(value):
            yield namespace.__name__, name, value
    for value in filter(inspect.ismodule, members.values()):
        yield from _exports(value)
