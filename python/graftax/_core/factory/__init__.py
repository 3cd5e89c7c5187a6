"""In: a kernel, a state class and arguments. Out: a transformation that keeps the contract."""
