"""Runs that the first release saved after two steps. Never write these files again."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

from tests.frameworks import FRAMEWORKS
from tests.optimizers import reference
from tests.rounding.reference import assert_same, random_bits

STORED = Path(__file__).with_name("stored")
SEED = 2**63 + 5
WEIGHTS = (np.arange(256) / 64 - 2).astype(reference.BF16)
GRADIENTS = [((np.arange(256) * step % 17 - 8) / 8).astype(reference.BF16) for step in (1, 2, 3)]


def random_at(offset):
    return lambda step: random_bits(WEIGHTS.shape, reference.step_key(SEED, step), offset)


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {"amsgrad": True, "old_steps": 2}), ("SGD", {"lr": 1e-3, "momentum": 0.9})],
)
def test_torch_resumes(name, options):
    import torch

    from lowbit.torch_backend import optim

    saved, framework = torch.load(STORED / f"{name}.pt", weights_only=True), FRAMEWORKS["torch"]
    fresh = getattr(optim, name)([torch.nn.Parameter(saved["weights"])])
    fresh.load_state_dict(saved["optimizer"])
    pickled = torch.load(STORED / f"{name}_whole.pt", weights_only=False)
    expected = getattr(reference, name.lower())(WEIGHTS, GRADIENTS, random_at(0), **options)
    for optimizer in (fresh, pickled):
        (weights,) = optimizer.param_groups[0]["params"]
        weights.grad = framework.array(GRADIENTS[2])
        optimizer.step()
        moments = [x for key, x in optimizer.state[weights].items() if key != "step"]
        assert len(moments) == len(expected) - 1
        for got, wanted in zip([weights.detach(), *moments], expected):
            assert_same(framework.numpy(got), wanted)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_pickled_optimizer_names_only_its_public_path(name):
    import torch

    from lowbit.torch_backend import optim

    data = pickle.dumps(getattr(optim, name)([torch.ones(1)]), 2)
    names = [text for _, text, _ in pickletools.genops(data) if str(text).startswith("lowbit")]
    assert names == [f"lowbit.torch_backend.optim {name}"]


def test_jax_resumes():
    """XLA and NumPy may differ in float32's last place, which decides a rare rounding."""
    import optax
    from flax import serialization

    from lowbit.jax_backend.optim import adamw

    optimizer, params = adamw(1e-3, weight_decay=1e-2, seed=SEED), {"w": np.zeros_like(WEIGHTS)}
    data = (STORED / "adamw.msgpack").read_bytes()
    params, state = serialization.from_bytes((params, optimizer.init(params)), data)
    updates, (adam, *_) = optimizer.update({"w": GRADIENTS[2]}, state, params)
    expected = reference.adamw(WEIGHTS, GRADIENTS, random_at(reference.offset_of_path("w")))
    for got, wanted in zip([optax.apply_updates(params, updates), adam.mu, adam.nu], expected):
        assert got["w"].dtype == wanted.dtype
        assert np.mean(np.asarray(got["w"]) == wanted) > 0.98
