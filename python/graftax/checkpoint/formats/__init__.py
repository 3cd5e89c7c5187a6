"""In: a path. Out: its `Contents`, which read arrays in pieces and write a changed copy."""
