"""In: a state class. Out: what each of its fields is, and their first values."""
