"""`AdamW(state_bits=8)` in torch: its values, its size, and states of other kinds."""

import copy
import math

import numpy as np
import pytest
import torch

from lowbit import _native
from lowbit.optimizers import _blocks
from lowbit.torch_backend.optim import AdamW
from tests.optimizers import reference
from tests.optimizers.reference import problem
from tests.optimizers.test_torch_interface import (
    assert_identical,
    everything,
    model,
    saved_and_loaded,
    train,
)
from tests.optimizers.test_torch_steps import SEED, exact_roots  # noqa: F401
from tests.optimizers.test_torch_steps import train as stepped
from tests.rounding.reference import assert_same, random_bits
from tests.torch_backend.common import noise

# Each with the length of its rows.
SHAPES = {(3, 1120): 1120, (7, 331): 331, (5, 6, 3, 3): 54, (70, 8): 560, (): 1}


def moments_of(state, row):
    return [reference.moment_of(state[i], state[2 + i], row, 1 + i) for i in range(2)]


def values(optimizer, parameter):
    state = [x for name, x in optimizer.state[parameter].items() if name != "step"]
    row = _blocks.row_length(parameter.shape, _blocks.row_axes(parameter.shape))
    return [torch.from_numpy(x) for x in moments_of(state, row)]


@pytest.mark.usefixtures("exact_roots")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("hard", [False, True])
def test_against_the_reference(use_isa, dtype, hard):
    for shape, row in list(SHAPES.items())[: 2 if hard else None]:
        weights, gradients = problem(shape, dtype, hard=hard)

        def random(step, shape=shape):
            return random_bits(shape, reference.step_key(SEED, step), 2 * 2**40)

        expected = reference.adamw_in_blocks(weights, gradients, random, row)
        for isa in _native.choices():
            use_isa(isa)
            written, *state = stepped(AdamW, {"state_bits": 8}, weights, gradients)
            for got, wanted in zip([written, *moments_of(state, row)], expected):
                assert_same(got, wanted, note=f"{shape} {isa}")


@pytest.mark.usefixtures("exact_roots")
@pytest.mark.parametrize("shape", [(300, 331), (100_003,), (9, 50, 10, 16)])
def test_strides_and_threads_change_nothing(use_isa, shape):
    arrays, before = problem(shape, "bfloat16", 2), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        got = stepped(
            AdamW, {"state_bits": 8}, *arrays, layout=lambda x: x.repeat_interleave(2, -1)[..., ::2]
        )
    finally:
        torch.set_num_threads(before)
    use_isa("portable")
    for mine, expected in zip(got, stepped(AdamW, {"state_bits": 8}, *arrays)):
        assert_same(mine, expected)


def test_known_answers(isa):
    """A change here breaks the exact resumption of every saved run."""
    gradients = [(np.linspace(-1, 3, 8) ** 5 / n).astype(reference.BF16) for n in (1, 2, 4)]
    _, *state = stepped(AdamW, {"state_bits": 8}, np.ones(8, reference.BF16), gradients, seed=7)
    assert [x.tobytes().hex() for x in state] == [
        "b9880026495d6d79",
        "7a1a015499c2e1fa",
        "76",
        "67",
    ]


def test_no_shape_takes_more_than_its_share():
    for shape in [(1000, n) for n in range(1, 200)] + [
        (64, n, k, k) for n in (3, 16) for k in (1, 3, 7)
    ]:
        scales = _blocks.scales_shape(shape, _blocks.row_axes(shape))
        assert 2 + 2 * math.prod(scales) / math.prod(shape) <= 2.081


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_any_dtype_follows_torch_at_two_bytes(dtype):
    def run(kind, dtype, **options):
        weight = torch.nn.Parameter(torch.zeros(64, 96, dtype=dtype))
        optimizer, generator = kind([weight], **options), torch.Generator()
        for _ in range(60):
            drawn = torch.randn(64, 96, generator=generator, dtype=wide)
            weight.grad = (drawn + 0.5).to(dtype)
            optimizer.step()
        return weight.detach().to(wide), sum(x.nbytes for x in optimizer.state[weight].values())

    wide = torch.promote_types(dtype, torch.float32)
    (got, size), (expected, _) = run(AdamW, dtype, state_bits=8), run(torch.optim.AdamW, wide)
    assert (got - expected).norm() < 0.08 * expected.norm()
    assert got.real.mean().item() == pytest.approx(expected.real.mean().item(), rel=0.01)
    assert size == 2.0625 * 64 * 96 * (1 + dtype.is_complex) + 8


def test_moments_follow_float32_ones_over_a_long_run():
    weights = [torch.nn.Parameter(torch.zeros(8192)) for _ in range(2)]
    optimizer = AdamW([{"params": weights[:1]}, {"params": weights[1:], "state_bits": 8}])
    gradient = noise(8192)
    for step in range(1500):  # Rounded to nearest, the second moment would never decay.
        weights[0].grad = weights[1].grad = gradient * (1 if step < 100 else 2**-4)
        optimizer.step()
    for got, name in zip(values(optimizer, weights[1]), ("exp_avg", "exp_avg_sq")):
        assert (got / optimizer.state[weights[0]][name]).mean().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("width", [4, 16, 64])
def test_rare_gradients_of_very_different_sizes_take_no_wild_step(width):
    """Narrow rows share a block, where a second moment could round to zero beside a large one."""

    def steps(kind, **options):
        generator, weight = torch.Generator(), torch.nn.Parameter(torch.zeros(256, width))
        sizes = 10 ** (torch.rand(256, 1, generator=generator) * 12 - 8)
        sizes = sizes * 10 ** (torch.rand(width, generator=generator) * -4)
        optimizer, largest = kind([weight], lr=1, weight_decay=0, **options), 0
        for _ in range(400):
            seen = torch.rand(256, 1, generator=generator) < 0.02
            weight.grad = torch.randn(256, width, generator=generator) * sizes * seen
            weight.data.zero_()
            optimizer.step()
            largest = max(largest, weight.abs().max().item())
        return largest

    assert steps(AdamW, state_bits=8) < 1.5 * steps(torch.optim.AdamW)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_trouble_stays_visible_and_in_its_block(isa, bad):
    weight = torch.nn.Parameter(torch.ones(96, dtype=torch.bfloat16))
    optimizer, weight.grad = AdamW([weight], state_bits=8), torch.ones_like(weight)
    weight.grad[40] = bad
    optimizer.step()
    assert weight.isnan().nonzero().tolist() == [[40]]
    weight.data.fill_(1), weight.grad.fill_(1)
    optimizer.step()
    assert weight.isnan().nonzero().flatten().tolist() == [*range(32, 64)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", [AdamW, torch.optim.AdamW])
def test_wider_states_load(kind, dtype):
    net = model(dtype if kind is AdamW else torch.float32)
    wide = kind(net.parameters())
    train(net, wide, 3)
    twin = copy.deepcopy(net).to(dtype)
    optimizer = AdamW(twin.parameters(), state_bits=8)
    optimizer.load_state_dict(saved_and_loaded(wide.state_dict()))
    for mine, theirs in zip(twin.parameters(), net.parameters()):
        for got, name in zip(values(optimizer, mine), ("exp_avg", "exp_avg_sq")):
            expected = wide.state[theirs][name].float()
            torch.testing.assert_close(got, expected, rtol=1 / 16, atol=expected.abs().max() / 1e5)
    train(twin, optimizer, 1)
    assert optimizer.state[twin[0].weight]["step"] == 4
    assert optimizer.state[twin[0].weight]["exp_avg_codes"].dtype == torch.uint8


def test_a_saved_state_brings_its_bits_and_a_group_can_leave_them():
    nets = [model(), model()]
    optimizers = [AdamW(nets[0].parameters(), state_bits=8), AdamW(nets[1].parameters())]
    train(nets[0], optimizers[0], 2)
    nets[1].load_state_dict(nets[0].state_dict())
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    assert_identical(*map(everything, nets, optimizers))
    optimizers[1].param_groups[0]["state_bits"] = None
    for net, optimizer in zip(nets, optimizers):
        train(net, optimizer, 1)
    assert_identical(*([*net.parameters()] for net in nets))
    assert [*optimizers[1].state[nets[1][0].bias]] == ["step", "exp_avg", "exp_avg_sq"]


def test_states_that_it_cannot_read_are_refused():
    net = model()
    optimizer = AdamW(net.parameters(), state_bits=8)
    train(net, optimizer, 1)
    before, saved = copy.deepcopy(everything(net, optimizer)), optimizer.state_dict()
    assert saved["param_groups"][0]["state_version"] == 1
    saved["param_groups"][0]["state_version"] = 2
    with pytest.raises(ValueError, match="has version 2"):
        optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match="amsgrad"):
        optimizer.load_state_dict(AdamW(net.parameters(), amsgrad=True).state_dict())
    with pytest.raises(ValueError, match="amsgrad"):
        optimizer.add_param_group({"params": [torch.ones(1)], "amsgrad": True})
    assert_identical(everything(net, optimizer), before)
    optimizer.state[net[0].weight]["exp_avg_scales"] = torch.zeros(1, 1, dtype=torch.uint8)
    with pytest.raises(ValueError, match="but its state is"):
        optimizer.step()
