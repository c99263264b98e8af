"""`Checkpoint.quantized`, and the rule for fused layers."""

import numpy as np
import pytest

import lowbit
from lowbit import Scheme
from lowbit.checkpoints import Checkpoint, CheckpointError, inspect
from lowbit.checkpoints._fused import fused_groups
from tests.checkpoints import test_layouts
from tests.checkpoints.files import (
    E4M3,
    SCHEMES,
    assert_same,
    convert,
    load,
    normal,
    save,
    save_model,
)

LAYOUTS = test_layouts.layouts()
OTHERS = [
    Scheme("e5m2", (None, 1)),
    Scheme("e3m2", (4, 8), "bf16"),
    Scheme("fp16", 8, "e5m2", True),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_its_values(layout, tmp_path):
    tensors, config, value = LAYOUTS[layout]
    folder = save_model(tmp_path, {f"fc.{name}": x for name, x in tensors.items()}, config)
    q = Checkpoint(folder).quantized("fc.weight")
    np.testing.assert_allclose(q.dequantize(), value, rtol=3e-7)
    assert q.nbytes <= 2 * sum(x.nbytes for x in tensors.values())


@pytest.mark.parametrize("shape", [(200, 320), (200, 64), (3, 130, 160)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_conversion_gives_its_scheme_and_codes(scheme, shape, tmp_path):
    source = save(tmp_path / "a.safetensors", {"fc.weight": normal(*shape)})
    convert(source, tmp_path / "b.safetensors", scheme, include="fc")
    checkpoint, stored = Checkpoint(tmp_path / "b.safetensors"), load(tmp_path / "b.safetensors")
    q = checkpoint.quantized("fc.weight")
    assert (q.scheme.name, q.shape) == (scheme, shape)
    assert q.codes.tobytes() == stored.get("fc.weight_packed", stored.get("fc.weight")).tobytes()
    np.testing.assert_allclose(q.dequantize(), checkpoint["fc.weight"], rtol=3e-7)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scheme", [*SCHEMES, *OTHERS], ids=str)
def test_any_saved_qtensor_comes_back(scheme, transposed, tmp_path):
    from safetensors.numpy import save_file

    experts = [lowbit.quantize(normal(9, 37, seed=seed) * 3**seed, scheme) for seed in range(3)]
    for q in (experts[0], lowbit.QTensor.stack(experts)):
        prefix = "w.transposed." if transposed else "w."
        save_file({prefix + name: x for name, x in q.state_dict().items()}, tmp_path / "a")
        checkpoint = Checkpoint(tmp_path / "a")
        values = q.dequantize().mT.copy() if transposed else q.dequantize()
        assert_same(checkpoint["w"], values)
        assert_same(checkpoint.quantized("w").dequantize(), values)
        assert transposed or checkpoint.quantized("w").scheme == q.scheme
        assert [tensor.name for tensor in inspect(tmp_path / "a").tensors] == ["w"]


def test_gpt_oss_experts_keep_the_shape_that_indexing_gives(tmp_path):
    blocks, scales = test_layouts.octets(2, 64, 2, 16), test_layouts.octets(2, 64, 2, high=140)
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    checkpoint = Checkpoint(save_model(tmp_path, tensors, {"model_type": "gpt_oss"}))
    assert_same(checkpoint.quantized("down_proj").dequantize(), checkpoint["down_proj"])


def test_fp8_without_a_scale_has_one_of_1(tmp_path):
    x = normal(4, 8, dtype=E4M3)
    q = Checkpoint(save(tmp_path / "a.safetensors", {"w": x})).quantized("w")
    assert_same(q.dequantize(), x.astype(np.float32))


def test_a_wide_or_absent_tensor_is_an_error(tmp_path):
    checkpoint = Checkpoint(save(tmp_path / "a.safetensors", {"w": normal(4, 8)}))
    with pytest.raises(CheckpointError, match=r"w \(float32.*not quantized"):
        checkpoint.quantized("w")
    with pytest.raises(KeyError, match="v"):
        checkpoint.quantized("v")


def test_only_siblings_and_experts_are_fused():
    groups = [
        ["0.attn.q_proj.weight", "0.attn.k_proj.weight", "0.attn.v_proj.base_layer.weight"],
        ["1.attn.q_proj.weight"],
        ["0.attn.o_proj.weight"],
        ["0.experts.0.gate_proj.weight", "0.experts.11.up_proj.weight"],
        ["0.experts.0.down_proj.weight", "0.experts.11.down_proj.weight"],
        ["0.shared_experts.gate_proj.kernel", "0.shared_experts.up_proj.kernel"],
        ["1.experts.gate_up_proj"],
    ]
    assert fused_groups(name for group in groups for name in group) == groups
