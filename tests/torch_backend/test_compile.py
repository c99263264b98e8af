"""torch.compile with Inductor, and torch.export."""

import subprocess
import sys

import pytest
import torch

import lowbit
import lowbit.torch_backend
from tests.torch_backend.common import encode, expected, independent, midpoints, noise, round_to


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **options)


def test_dynamic_shapes_keys_and_offsets():
    def function(x, key, offset):
        codes = encode(x.T, key, offset=offset)
        return codes, lowbit.unpack(lowbit.pack(codes & 15, "e2m1"), "e2m1", codes.shape[1])

    function = compiled(function, dynamic=True)
    function(noise(4, 6), 2, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape, key, offset in [((10, 7), 5, 9), ((64, 300), 2**40, 2**33), ((8, 3), 77, 16)]:
            codes, low_bits = function(noise(*shape), key, offset)
            assert torch.equal(codes, expected(noise(*shape).T, key, offset))
            assert torch.equal(low_bits, codes & 15)
    for key in (2**63, 2**64 - 1, 2**63 - 1):
        assert torch.equal(function(noise(4, 6), key, key)[0], expected(noise(4, 6).T, key, key))


def test_a_key_that_changes_at_every_step_compiles_twice_at_most():
    function, x = compiled(encode), noise(100)
    function(x, 2), function(x, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert all(torch.equal(function(x, key), expected(x, key)) for key in range(4, 20))


@pytest.mark.parametrize("grad", [False, True])
def test_draws_stay_distinct_and_a_seed_reproduces_them(grad):
    def function(x):
        pair = torch.ops.lowbit.round_to_fp8_represented_as_int8
        return round_to(x), round_to(x), pair(x, 3), pair(x, 3)

    function, x = compiled(function), midpoints(4096).requires_grad_(grad)
    torch.manual_seed(0)
    first, second = function(x), function(x)
    torch.manual_seed(0)
    assert all(map(torch.equal, first, function(x)))
    assert all(map(independent, first, second))
    assert independent(*first[:2])
    assert independent(*first[2:])


def test_drawn_keys_use_all_64_bits():
    from lowbit.torch_backend import _keys

    draw = compiled(lambda x: _keys.stream(None, 0, x).origin[0])
    keys = torch.stack([draw(noise(1)) for _ in range(400)])
    shares = ((keys[:, None] >> torch.arange(64)) & 1).float().mean(0)
    assert ((shares - 0.5).abs() < 0.15).all()


def test_a_generator_advances_as_it_does_eagerly():
    generator, twin = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    torch.compiler.reset()
    function, x = torch.compile(lambda x: encode(x + 0, generator)), noise(100)
    assert all(torch.equal(function(x), encode(x, twin)) for _ in range(3))


def test_no_write_to_out_is_dropped():
    def function(x, codes, values):
        encode(x, 1, out=codes[1])
        torch.ops.custom.undo_int8_fp8(codes[1], 3, values.T[0])
        inner = torch.zeros_like(codes[0])
        before = inner + 1
        lowbit.round_to_fp8_represented_as_int8(values[:, 0], 3, inner)
        lowbit.cast(x.neg(), "bf16", out=x)
        return before, inner

    x = noise(50).bfloat16()
    codes, values, copy = torch.zeros(2, 50, dtype=torch.uint8), x.new_zeros(50, 2), x.clone()
    before, inner = compiled(function)(copy, codes, values)
    assert torch.equal(codes, torch.stack([torch.zeros_like(inner), expected(x, 1)]))
    assert torch.equal(values[:, 0], codes[1].view(torch.float8_e4m3fn).bfloat16())
    assert (before == 1).all()
    assert torch.equal(inner, codes[1])
    assert torch.equal(copy, -x)


def test_the_first_call_may_be_a_compiled_one():
    code = """if True:
        import torch, lowbit
        f = torch.compile(lambda x: lowbit.encode(x, torch.float8_e4m3fn), fullgraph=True)
        print(f(torch.ones(1)).item())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "56\n"


def test_a_users_format_is_a_constant():
    def function(x):
        return lowbit.round_to(x, lowbit.Format(3, 3, specials="fn")), lowbit.round_to(x, outer)

    outer, x = lowbit.Format(5, 4, bias=12), noise(100)
    assert all(map(torch.equal, compiled(function, dynamic=True)(x), function(x)))


class Model(torch.nn.Module):
    def forward(self, x, key):
        return encode(x, key), encode(x), encode(x), round_to(x, key)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, tmp_path):
    example, shapes = (noise(4, 8), torch.tensor(0)), ({0: torch.export.Dim("rows")}, None)
    program = torch.export.export(Model(), example, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program.run_decompositions(), tmp_path / "model.pt2")
    x = midpoints(600, 8).float().requires_grad_()
    keyed, first, second, values = torch.export.load(tmp_path / "model.pt2").module()(
        x, torch.tensor(5)
    )
    assert torch.equal(keyed, expected(x, 5))
    assert independent(first, second)
    assert torch.equal(torch.autograd.grad(3 * values.sum(), x)[0], torch.full_like(x, 3))
