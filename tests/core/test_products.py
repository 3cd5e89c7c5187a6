"""Matrix products ask for full precision. A CPU always gives it, so these read the request."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

import graftax as gx
from support.catalog import cases

MATRIX = jnp.eye(3)
EXACT = (jax.lax.Precision.HIGHEST,) * 2


def requests(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation.params["precision"]
        for inner in jaxprs_in_params(equation.params):
            yield from requests(inner)


def precisions(function, *args):
    """The precision that each product asks for, where the program has set no default."""
    with jax.default_matmul_precision(None):
        return set(requests(jax.make_jaxpr(function)(*args).jaxpr))


def first_update(tx):
    return lambda g: tx.update(g, tx.init(g), g)[0]


FUNCTIONS = {
    "nnls": lambda x: gx.nnls(x, x, 2),
    "power_iteration": lambda x: gx.power_iteration(x)[0],
    "matrix_inverse_pth_root": lambda x: gx.matrix_inverse_pth_root(x, 2)[0],
    "ntxent": lambda x: gx.losses.ntxent(x, jnp.array([0, 0, 1])),
    "galore": first_update(gx.contrib.galore(0.1, rank=2)),
    "shampoo": first_update(gx.contrib.shampoo(0.1)),
    "soap": first_update(gx.contrib.soap(0.1)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_products_and_their_derivatives_keep_every_bit(name):
    def with_derivative(x):
        return jax.jvp(FUNCTIONS[name], (x,), (x,))

    assert precisions(with_derivative, MATRIX) == {EXACT}


def test_muon_leaves_the_precision_to_the_program():
    assert precisions(first_update(gx.contrib.muon(0.1)), MATRIX) == {None}


@pytest.mark.full
@pytest.mark.parametrize("case", [c for c in cases() if "muon" not in c.call.name], ids=str)
def test_no_other_transformation_rounds_its_factors(case):
    subject = case.subject()
    asked = precisions(lambda p: subject.update(p, subject.tx.init(p)), subject.params())
    assert asked <= {EXACT}
