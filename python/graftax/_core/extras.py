"""Import a package that only some features need."""

import importlib
from typing import Any


def require(module: str, *, extra: str, needed_by: str) -> Any:
    """Import `module`, or say how to install it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in (package, module):
            raise
        raise ModuleNotFoundError(
            f"{needed_by} needs the extra graftax[{extra}]. Install it with: pip install {package}",
            name=package,
        ) from error
