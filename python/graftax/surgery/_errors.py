"""What surgery raises and warns."""


class SurgeryError(ValueError):
    """A state cannot be carried over, read or restored as asked. Nothing was changed."""

    def _repr_html_(self) -> str | None:
        # An error that lists differences carries their table.
        show = getattr(self.args[0], "_repr_html_", None) if self.args else None
        return str(show()) if show else None


class MigrationWarning(UserWarning):
    """A state was carried over, but training may not go on as expected."""
