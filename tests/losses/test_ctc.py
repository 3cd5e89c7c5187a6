import itertools

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from graftax import losses
from support.compare import assert_close

FRAMES, CLASSES, LENGTH = 5, 3, 3
ours = jax.jit(losses.ctc_loss_with_forward_probs)
theirs = jax.jit(optax.losses.ctc_loss_with_forward_probs)
gradient = jax.jit(jax.grad(lambda *arguments: losses.ctc_loss(*arguments).sum()))

drawn = given(
    logits=arrays(np.float32, (FRAMES, CLASSES), elements=st.floats(-6, 6, width=32)),
    skipped=arrays(bool, FRAMES),
    labels=st.lists(st.integers(1, CLASSES - 1), max_size=LENGTH),
)
LOGITS = np.random.default_rng(0).normal(size=(FRAMES, CLASSES)).astype(np.float32)
NONE = np.zeros(FRAMES, bool)


def batch(logits, skipped, labels, pad=0):
    padded = np.arange(LENGTH) >= len(labels)
    labels = np.array(labels + [pad] * (LENGTH - len(labels)))
    return logits[None], skipped[None] * 1.0, labels[None], padded[None] * 1.0


def over_all_alignments(logits, labels):
    p = np.exp(logits.astype(float))
    p /= p.sum(-1, keepdims=True)
    return sum(
        p[range(len(p)), list(path)].prod()
        for path in itertools.product(range(CLASSES), repeat=len(p))
        if [c for c, _ in itertools.groupby(path) if c] == labels
    )


@drawn
def test_the_loss_sums_over_all_alignments(logits, skipped, labels):
    (loss,), *_ = ours(*batch(logits, skipped, labels))
    if probability := over_all_alignments(logits[~skipped], labels):
        assert loss == pytest.approx(-np.log(probability), rel=1e-5, abs=1e-5)
    else:
        assert loss == pytest.approx(1e5, rel=1e-3)


@drawn
def test_forward_variables_agree_with_optax(logits, skipped, labels):
    arguments = batch(logits, skipped, labels)
    for got, want in zip(ours(*arguments), theirs(*arguments), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


def test_padding_may_hold_anything():
    skipped = np.array([False, True, False, False, True])
    clean = batch(LOGITS, skipped, [1, 2])
    dirty = batch(np.where(skipped[:, None], np.nan, LOGITS), skipped, [1, 2], pad=-100)
    assert_close((ours(*dirty)[0], gradient(*dirty)), (ours(*clean)[0], gradient(*clean)), rtol=0)


def test_a_logit_may_be_minus_infinity():
    logits = LOGITS.copy()
    logits[0, 0] = logits[2, 1] = logits[3, 2] = -np.inf
    arguments = batch(logits, NONE, [1, 2])
    assert ours(*arguments)[0][0] == pytest.approx(-np.log(over_all_alignments(logits, [1, 2])))
    assert_close(gradient(*arguments), gradient(np.maximum(logits, -50)[None], *arguments[1:]))


def test_labels_that_are_no_sequence_of_classes_give_nan():
    assert np.isnan(ours(*batch(LOGITS, NONE, [1, CLASSES]))[0])
    *arguments, padded = batch(LOGITS, NONE, [1, 2], pad=1)
    assert np.isnan(ours(*arguments, padded[:, ::-1])[0])


@pytest.mark.parametrize(
    ("frames", "length", "want"), [(2, 0, 2 * np.log(3)), (0, 0, 0), (0, 1, 1e5 - np.log(2))]
)
def test_sequences_may_be_empty(frames, length, want):
    logits, labels = np.zeros((1, frames, 3)), np.ones((1, length), int)
    assert ours(logits, logits[..., 0], labels, 0 * labels)[0][0] == pytest.approx(want)


@pytest.mark.full
def test_second_derivatives_agree_with_optax():
    logits, *rest = batch(LOGITS, NONE, [1, 1])

    def curvature(library):
        slope = jax.grad(lambda x: library.ctc_loss(x, *rest).sum())
        return jax.jit(lambda x: jax.jvp(slope, (x,), (x,))[1])(logits)

    assert_close(curvature(losses), curvature(optax.losses))
