"""The `graftax` command, also as `python -m graftax`."""

import sys

from graftax.checkpoint._command import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
