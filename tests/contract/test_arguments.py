"""Every factory refuses arguments that cannot work, and tells other values apart."""

import inspect
import re

import numpy as np
import pytest

import graftax as gx
from graftax._core.factory.arguments import Rule, rule_of
from graftax._core.factory.recipe import same_recipe
from support.catalog import cases, lookup, resolve

each_case = pytest.mark.parametrize("case", cases(), ids=str)

# What an argument's meaning rules out, whatever its annotation says. The first match counts.
MEANINGS = [
    (r"(adam_)?b[123]|beta[123]|rho|momentum|(statistics_)?decay|\w+_fraction", [-0.1, 1.1]),
    (r"(decrease_)?factor", [-0.1, 1.1]),
    (r"k|rank|num_betas|patience|(memory|accumulation)_size|(training|max_linesearch)_steps", [0]),
    (r"sync_period|precondition_every|every_k_schedule|update_(interval|proj_gap)", [0, 1.5]),
    (r"cooldown|idx|ns_steps|max_backtracking_steps|\w+_dim(_size_to_factor)?", [-1, 1.5]),
    (
        r"\w*eps(_root|ilon)?|\w*tol|clipping|l2_norm_clip|\w*threshold|(min|max|initial|estim)_\w+",
        [-1],
    ),
    (r"eta\w*|noise_multiplier|trust_coefficient|warmup_steps|decay_rate", [-1]),
    (r"\w*dtype\w*", [np.int32, "half precision"]),
]
# A bias correction divides by one minus these.
DEBIASED = {
    "b1 b2": "adam adamw nadam nadamw amsgrad adabelief lamb radam yogi scale_by_adam",
    "b1": "adamax adamaxw",
    "b1 b2 b3": "adan",
}


def meaningless(case, name):
    found = next((bad for pattern, bad in MEANINGS if re.fullmatch(pattern, name)), [])
    debiased = any(name in n.split() and case.call.name in f.split() for n, f in DEBIASED.items())
    return found + [1.0] * debiased


def call_of(case):
    factory = lookup(gx, case.call.name)
    call = inspect.signature(factory).bind(
        *resolve(gx, case.call.args), **resolve(gx, case.call.kwargs)
    )
    call.apply_defaults()
    return factory, call


def built(factory, call, **changes):
    changed = inspect.BoundArguments(call.signature, call.arguments | changes)
    return factory(*changed.args, **changed.kwargs)


@each_case
def test_arguments_that_cannot_work_are_refused_by_name(case):
    factory, call = call_of(case)
    bad = list(case.bad.items())
    for name, parameter in call.signature.parameters.items():
        bad += [(name, x) for x in meaningless(case, name)]
        if type(call.arguments[name]) in (int, float) and name not in ("key", "seed"):
            bad.append((name, np.nan))
        rule = rule_of(parameter.annotation)
        if isinstance(rule, Rule):
            bad += [(name, x) for x in (np.nan, -1, 0, 1, 1.5) if not rule.holds(np.float64(x))]
        elif rule is None:
            is_number = type(parameter.default) in (int, float) and name not in case.bad
            assert not is_number, f"annotate {name} with what it may be"
    for name, value in bad:
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            built(factory, call, **{name: resolve(gx, value)})


@each_case
def test_another_value_of_any_number_gives_an_unequal_transformation(case):
    factory, call = call_of(case)
    for name, value in call.arguments.items():
        if type(value) in (int, float):
            other = value + 1 if type(value) is int else value * 0.99 or 0.01
            first, second = built(factory, call), built(factory, call, **{name: other})
            assert first != second, name
            assert not same_recipe(first, second), name
