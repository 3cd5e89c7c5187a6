import jax.numpy as jnp
import optax

import graftax as gx
from graftax.surgery import Resize
from support.compare import assert_close, layout
from support.training import make, run


def mixed(rows=3):
    real, imaginary, plain = make([(rows, 2), (rows, 2), (2,)])
    return {"complex": (real + 1j * imaginary) / 4, "real": plain}


def split_adamw(lib):
    return lib.contrib.split_real_and_imaginary(lib.adamw(0.01, weight_decay=0.5))


def test_complex_and_real_leaves_get_optax_s_numbers_and_layout():
    ours, theirs = (run(split_adamw(lib), mixed()) for lib in (gx, optax))
    assert_close(ours, theirs)
    assert layout(ours) == layout(theirs)


def test_an_infinite_part_leaves_the_other_as_it_is():
    tx, g = gx.contrib.split_real_and_imaginary(gx.identity()), jnp.array([complex(1, jnp.inf)])
    assert tx.update(g, tx.init(g))[0].real.tolist() == [1]


def test_both_parts_follow_their_parameter():
    tx = split_adamw(gx)
    old, state = run(tx, mixed())
    grown = gx.migrate(tx, state, old, mixed(rows=4), Resize("complex"))
    before, after = (s.inner_state[0].nu["complex"] for s in (state, grown))
    assert_close(list(after), [jnp.pad(x, ((0, 1), (0, 0))) for x in before], 0)
