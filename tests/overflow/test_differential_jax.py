"""What `fits=` predicts of Flax transformers, against what the real narrow run does."""

import jax
import numpy as np
import pytest

from lowbit import watch
from tests.overflow import flax_architectures


def disagreements(function, tokens, weights):
    """The weights grow until the run breaks. `plain` is that run with no lowbit in it."""
    predicted, real, plain = watch(function, fits="fp16"), watch(function), jax.jit(function)
    for gain in (1, 4, 16, 64, 256, 1024, 4096, 16384):
        wide, report = predicted(weights(gain), tokens)
        narrow = weights(gain, "float16"), tokens
        first, found = real(*narrow)[1].first, jax.tree.leaves(plain(*narrow))
        if (report.first, report.unsure) != (first, []) or "stay wide" in str(report):
            yield f"gain {gain}: the real run has {first}, but\n{report}"
        if gain == 1:
            pairs = zip(jax.tree.leaves(wide), found)
            if first or not all(np.allclose(a, b, rtol=0.05, atol=0.05) for a, b in pairs):
                yield f"it is not healthy to begin with\n{report}"
        if not all(np.isfinite(x).all() for x in found):
            if report.first is None:
                yield f"gain {gain}: a false all-clear\n{report}"
            return
    if first is None:
        yield "it never breaks"


def test_architectures_as_their_weights_grow(sample):
    wrong = []
    for name in sample(flax_architectures.ARCHITECTURES, 1):
        model, tokens, weights = flax_architectures.build(name)
        wrong += [f"{name}, {x}" for x in disagreements(model.apply, tokens, weights)]
    assert not wrong, "\n\n".join(wrong)


@pytest.mark.whole
@pytest.mark.parametrize("name", ["maxtext", "rematted"])
def test_their_gradients(name):
    model, tokens, weights = flax_architectures.build(name)

    def loss(params, tokens):
        return -jax.nn.log_softmax(model.apply(params, tokens))[np.arange(8), tokens].mean()

    assert not list(disagreements(jax.value_and_grad(loss), tokens, weights))
