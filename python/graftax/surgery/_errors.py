"""What surgery raises and warns."""


class SurgeryError(ValueError):
    """A state cannot be carried over, read or restored as asked. Nothing was changed."""


class MigrationWarning(UserWarning):
    """A state was carried over, but training may not go on as expected."""
