"""The error for a name, path or pattern that does not pick what it should."""


class PathError(KeyError, ValueError):
    """A name, path or pattern matched nothing, or a name matched too much.

    It is a `KeyError`, as optax raises, and a `ValueError`, like every other refusal of a path.
    """

    def __str__(self) -> str:
        # KeyError would show the message's repr.
        return Exception.__str__(self)
