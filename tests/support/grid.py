"""Splits a grid of cases between `make test` and `make test ARGS=--full`."""

import pytest


def sampled(cases, *quick):
    """Return `cases` as parameters, of which only those in `quick` run without `--full`."""
    cases = list(cases)
    if unknown := [case for case in quick if case not in cases]:
        raise ValueError(f"{unknown} are not among the cases.")
    return [pytest.param(case, marks=() if case in quick else pytest.mark.full) for case in cases]
