"""The operators as torch sees them: keys, `out=`, TorchScript, meta tensors and bad calls."""

import subprocess
import sys
from typing import Optional

import pytest
import torch

import lowbit
from lowbit.torch_backend import round_to_fp8_represented_as_int8, undo_int8_fp8
from tests.torch_backend.common import encode, expected, independent, midpoints, noise
from tests.versions import require_torchscript

STOCHASTIC = "encode e4m3_bias7_fn float32 uint8 stochastic overflow"


@pytest.mark.parametrize("namespace", ["lowbit", "custom"])
def test_the_pairs_schemas(namespace):
    for name, first in (("round_to_fp8_represented_as_int8", "t"), ("undo_int8_fp8", "fp8_tensor")):
        schema = str(getattr(getattr(torch.ops, namespace), name).default._schema)
        tail = "int n_mantissa, Tensor? out=None) -> Tensor"
        assert schema == f"{namespace}::{name}(Tensor {first}, {tail}"


def test_a_taken_custom_name_is_left_alone():
    code = """if True:
        import torch
        theirs = torch.library.Library("custom", "DEF")
        theirs.define("undo_int8_fp8(Tensor x) -> Tensor")
        theirs.impl("undo_int8_fp8", torch.neg, "CPU")
        import lowbit.torch_backend
        codes = torch.ops.custom.round_to_fp8_represented_as_int8(torch.ones(()), 3)
        print(codes.item(), torch.ops.custom.undo_int8_fp8(torch.ones(())).item())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "56 -1.0\n"


def there_and_back(t: torch.Tensor, codes: torch.Tensor, out: Optional[torch.Tensor] = None):
    round_to_fp8_represented_as_int8(t, 3, out=codes)  # Only the write is used.
    return lowbit.undo_int8_fp8(codes, 3, out)


def test_a_script_saves_loads_and_keeps_its_writes(tmp_path):
    require_torchscript()
    torch.jit.script(there_and_back).save(str(tmp_path / "pair.pt"))
    loaded, x = torch.jit.load(tmp_path / "pair.pt"), midpoints(4096)
    for seed in range(4):  # TorchScript optimises after the first calls.
        codes, out = torch.zeros(4096, dtype=torch.uint8), torch.zeros_like(x)
        torch.manual_seed(seed)
        assert loaded(x, codes, out).data_ptr() == out.data_ptr()
        torch.manual_seed(seed)
        assert torch.equal(codes, encode(x))
        assert torch.equal(out, codes.view(torch.float8_e4m3fn).bfloat16())


def twice(t: torch.Tensor):
    return round_to_fp8_represented_as_int8(t, 3), round_to_fp8_represented_as_int8(t, 3)


@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_keeps_draws_apart(how):
    require_torchscript()
    x = midpoints(4096)
    program = (
        torch.jit.script(twice) if how == "script" else torch.jit.trace(twice, x, check_trace=False)
    )
    results = [program(x) for _ in range(4)]
    assert independent(*results[-1])
    assert independent(results[-1][0], results[-2][0])


def test_every_kind_of_key():
    x = noise(1000)
    assert torch.equal(encode(x, torch.tensor(-2)), expected(x, 2**64 - 2))
    assert torch.equal(encode(x, 3, offset=torch.tensor(2**40)), expected(x, 3, 2**40))
    generator, twin = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    torch.manual_seed(1)
    for _ in range(2):
        key = torch.randint(-(2**63), 2**63 - 1, (), generator=twin).item() % 2**64
        assert torch.equal(encode(x, generator), expected(x, key))
        assert torch.equal(encode(x), expected(x, key))
    assert torch.equal(generator.get_state(), twin.get_state())


def test_a_seed_keeps_giving_the_same_bytes():
    assert encode(midpoints(8), torch.Generator().manual_seed(0)).tolist() == [
        57,
        56,
        56,
        56,
        56,
        57,
        56,
        57,
    ]


def test_other_modes_and_bad_calls_draw_nothing():
    state = torch.get_rng_state()
    lowbit.encode(noise(4), "e4m3")
    with pytest.raises(ValueError, match="shape"):
        encode(noise(4), out=torch.zeros(3, dtype=torch.uint8))
    assert torch.equal(torch.get_rng_state(), state)


def test_meta_tensors():
    x = torch.empty(3, 5, device="meta")
    results = [encode(x), lowbit.cast(x, "bf16"), lowbit.pack(encode(x, 1), "e2m3")]
    results.append(undo_int8_fp8(results[0], 3, torch.empty_like(results[1])))
    assert {result.device.type for result in results} == {"meta"}
    assert [(r.dtype, r.shape[1]) for r in results] == [
        (torch.uint8, 5),
        (torch.bfloat16, 5),
        (torch.uint8, 4),
        (torch.bfloat16, 5),
    ]
    with pytest.raises(ValueError, match="device"):
        encode(noise(3, 5), out=results[0])


def test_a_default_device_does_not_matter():
    x = noise(100)
    with torch.device("meta"):
        codes, drawn = encode(x, 1), encode(x)
    assert torch.equal(codes, expected(x, 1))
    assert drawn.is_cpu


def test_lazily_negated_tensors():
    x = torch.complex(noise(100), noise(100)).conj().imag
    assert x.is_neg()
    assert torch.equal(encode(x, 1), expected(-noise(100), 1))


def test_subclasses_and_inference_mode():
    class Mine(torch.Tensor):
        pass

    x = noise(100)
    for each in (torch.nn.Parameter(x), x.as_subclass(Mine)):
        assert torch.equal(encode(each, 1), expected(x, 1))
    with torch.inference_mode():
        out = encode(x, 1, out=torch.zeros(100, dtype=torch.uint8))
    with pytest.raises(ValueError, match="inference mode"):
        encode(x, 2, out=out)
    assert torch.equal(out, expected(x, 1))


def test_opcheck():
    x, stream, out = noise(4, 6).T, torch.tensor([1, 2]), torch.zeros(6, 4, dtype=torch.uint8)
    rounded = "round_to e4m3_bias7_fn float32 float32 nearest overflow"
    for operator, arguments in [
        (torch.ops.lowbit._convert, (x, STOCHASTIC, stream, [])),
        (torch.ops.lowbit._convert, (x.clone().requires_grad_(), rounded, None, [])),
        (torch.ops.lowbit._convert_out, (x, STOCHASTIC, stream, [], out)),
        (torch.ops.lowbit.undo_int8_fp8, (encode(x), 3)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


PAIR, CONVERT = torch.ops.lowbit.round_to_fp8_represented_as_int8, torch.ops.lowbit._convert_out
STREAM = torch.tensor([1, 2])
BAD_CALLS = {
    "n_mantissa must be": lambda x, out: PAIR(x, 7, out),
    "t must be bfloat16": lambda x, out: PAIR(x.int(), 3, out),
    "out must have the input's shape": lambda x, out: PAIR(x[:3], 3, out),
    "out must have the result's dtype": lambda x, out: PAIR(x, 3, out.view(torch.int8)),
    "must be a dense tensor": lambda x, out: PAIR(x.to_sparse(), 3, out),
    "out must be a dense tensor": lambda x, out: PAIR(x, 3, out.to_sparse()),
    "storage has been cut": lambda x, out: PAIR(freed(x), 3, out),
    "describes no conversion": lambda x, out: CONVERT(x, "encode", STREAM, [], out),
    "x must be torch.float32": lambda x, out: CONVERT(x.half(), STOCHASTIC, STREAM, [], out),
    "stream must be given": lambda x, out: CONVERT(x, STOCHASTIC, None, [], out),
    "stream must hold": lambda x, out: CONVERT(x, STOCHASTIC, STREAM.int(), [], out),
    "index_strides": lambda x, out: CONVERT(x, STOCHASTIC, STREAM, [1, 1], out),
    "dtype, uint8": lambda x, out: CONVERT(x, STOCHASTIC, STREAM, [], out.view(torch.bool)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_through_torch_ops(message):
    out = torch.zeros(4, dtype=torch.uint8)
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message](noise(4), out)
    assert not out.any()


class Rounded(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return encode(midpoints(2**18)), encode(midpoints(2**18), 1)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers(start):
    keyed = encode(midpoints(2**18), 1)  # The parent's threads have run before it forks.
    loader = torch.utils.data.DataLoader(
        Rounded(), batch_size=None, num_workers=2, multiprocessing_context=start, timeout=120
    )
    items = list(loader)
    assert all(independent(a[0], b[0]) for i, a in enumerate(items) for b in items[:i])
    assert all(torch.equal(item[1], keyed) for item in items)
