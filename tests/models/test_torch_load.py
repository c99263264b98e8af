"""load_quantized, against transformers' own loader on the same values."""

import copy
import json
import pickle

import accelerate
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import lowbit
from lowbit.checkpoints import Checkpoint, CheckpointError, CheckpointWarning
from lowbit.torch_backend import QuantizedLinear, load_quantized, quantize_model
from tests.checkpoints.files import SCHEMES, convert, load, normal, save, save_model
from tests.checkpoints.test_layouts import layouts
from tests.models.common import CONFIGS, assert_close, logits, snapshot, tiny


def widened(folder):
    convert(folder, folder.with_name("wide"), "fp32")
    return transformers.AutoModelForCausalLM.from_pretrained(folder.with_name("wide"))


def converted(kind, scheme, tmp_path, **options):
    tiny(kind).save_pretrained(tmp_path / "dense")
    convert(tmp_path / "dense", tmp_path / "packed", scheme, **options)
    return tmp_path / "packed"


def size(model):
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        *zip(CONFIGS, ["nvfp4", "mxfp4"] * 9),
        *[("mixtral", x) for x in SCHEMES],
        ("gpt2", "fp8_row"),
    ],
)
def test_a_converted_model_loads_and_is_saved_again(kind, scheme, tmp_path):
    folder = converted(kind, scheme, tmp_path)
    model, dense = load_quantized(folder), widened(folder)
    assert isinstance(model, type(dense))
    assert not model.training
    assert_close(logits(model), logits(dense))
    assert size(model) < 1.3 * sum(x.nbytes for x in load(folder).values())
    model.save_pretrained(tmp_path / "again")
    assert_close(logits(load_quantized(tmp_path / "again")), logits(model), 0)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gpt_oss", "llama4_text"])
def test_a_quantized_model_is_saved_for_both_loaders(kind, tmp_path):
    model = tiny(kind)
    quantize_model(model, "nvfp4")
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "packed", max_shard_size="20kB")
    loaded = load_quantized(tmp_path / "packed")
    assert_close(logits(loaded), logits(model), 0)
    assert loaded.generation_config.max_new_tokens == 7
    assert_close(logits(widened(tmp_path / "packed")), logits(model))
    model.load_state_dict(loaded.state_dict())
    assert_close(logits(load_quantized(tmp_path / "packed", model=model)), logits(loaded), 0)


def test_from_pretrained_refuses_a_packed_folder_and_no_other(tmp_path):
    model = tiny("llama")
    dense = type(model)(model.config)
    quantize_model(model, "mxfp4")
    assert b"_backend._layers" not in pickle.dumps(model)
    for each in (model, copy.deepcopy(model).half(), pickle.loads(pickle.dumps(model))):
        each.save_pretrained(tmp_path / "packed")
        assert load_quantized(tmp_path / "packed").dtype == each.dtype
        with pytest.raises(ValueError, match="quantization config"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    dense.save_pretrained(tmp_path / "dense")
    assert_close(logits(type(dense).from_pretrained(tmp_path / "dense")), logits(dense))


def test_experts_with_a_global_scale_each(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "packed")
    tensors = load(tmp_path / "packed")
    for name in [name for name in tensors if ".experts." in name]:
        q = lowbit.quantize(tensors.pop(name), "nvfp4")
        scales = q.stored_scales.view(normal(1, dtype="float8_e4m3fn").dtype)
        tensors |= {name: q.codes, f"{name}_scale": scales, f"{name}_scale_2": q.global_scale}
    save(tmp_path / "packed" / "model.safetensors", tensors)
    model = load_quantized(tmp_path / "packed")
    assert_close(logits(model), logits(widened(tmp_path / "packed")))
    model.save_pretrained(tmp_path / "again")
    assert_close(logits(load_quantized(tmp_path / "again")), logits(model), 0)


def test_gpt_oss_as_it_is_published(tmp_path):
    tiny("gpt_oss").save_pretrained(tmp_path / "packed")
    tensors = load(tmp_path / "packed")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        q = lowbit.quantize(tensors.pop(name).mT, "mxfp4")
        blocks = q.codes.reshape(*q.stored_scales.shape, 16)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": q.stored_scales}
    save(tmp_path / "packed" / "model.safetensors", tensors)
    model = load_quantized(tmp_path / "packed")
    assert model.model.layers[0].mlp.experts.down_proj.scheme.name == "mxfp4"
    assert_close(logits(model), logits(widened(tmp_path / "packed")))


@pytest.mark.filterwarnings("error::lowbit.checkpoints.CheckpointWarning")
def test_a_quantized_embedding_stays_packed_and_tied(tmp_path):
    folder = converted("llama", "fp8_block", tmp_path, include="embed_tokens")
    model = load_quantized(folder)
    assert model.lm_head.weight.data_ptr() == model.model.embed_tokens.weight.codes.data_ptr()
    assert_close(logits(model), logits(widened(folder)))
    model.save_pretrained(tmp_path / "again")
    assert_close(logits(load_quantized(tmp_path / "again")), logits(model), 0)


def test_a_head_that_was_packed_apart_from_its_embedding_stays_so(tmp_path):
    model = tiny("llama")
    quantize_model(model, "mxfp4", include="lm_head")
    model.save_pretrained(tmp_path)
    assert_close(logits(load_quantized(tmp_path)), logits(model), 0)


@pytest.mark.parametrize(
    "place", [torch.device("cpu"), torch.device("meta"), accelerate.init_empty_weights()]
)
def test_a_given_model_is_filled_in_its_own_dtype_or_another(place, tmp_path):
    folder = converted("llama", "mxfp4", tmp_path)
    with place:
        model = tiny("llama")
    assert load_quantized(folder, model=model, dtype=torch.bfloat16) is model
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert_close(logits(model), logits(load_quantized(folder, dtype="bf16")), 0)
    assert load_quantized(folder, model=tiny("llama").double()).dtype == torch.float64
    assert load_quantized(folder, device="meta").device.type == "meta"


@pytest.mark.parametrize("layout", layouts())
def test_every_layout_stays_packed(layout, tmp_path):
    tensors, config, value = layouts()[layout]
    folder = save_model(tmp_path, {f"0.{name}": x for name, x in tensors.items()}, config)
    model = nn.Sequential(nn.Linear(*value.shape[::-1], bias=False, device="meta"))
    x = torch.from_numpy(normal(3, value.shape[1]))
    assert isinstance(load_quantized(folder, model=model)[0], QuantizedLinear)
    assert_close(model(x), torch.from_numpy(x.numpy() @ value.T).float())


def test_a_quantized_convolution_stays_packed(tmp_path):
    q, x = lowbit.quantize(normal(4, 3, 2, 32), "mxfp4"), torch.randn(1, 3, 5, 40)
    path = save(tmp_path / "a.safetensors", {f"weight.{k}": v for k, v in q.state_dict().items()})
    model = load_quantized(path, model=nn.Conv2d(3, 4, (2, 32), bias=False))
    assert size(model) == q.nbytes
    assert_close(model(x), nn.functional.conv2d(x, torch.from_numpy(q.dequantize())))


def small(device="cpu"):
    with torch.device(device):
        return nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"2.bias": None}, r"lacks 2\.bias"),
        ({"1.running_var": None}, r"lacks 1\.running_var"),
        ({"3.bias": np.ones(2, np.float32)}, r"no place for 3\.bias"),
        ({"2.weight": normal(8, 2)}, r"2\.weight \(\[8, 2\] for the model's \[2, 8\]\)"),
        ({"2.bias": np.ones(2, np.int32)}, r"2\.bias \(int32 for the model's float16\)"),
        ({"2.bias": np.float32([1, 1e5])}, r"2\.bias has values that float16 can't hold"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(changes, message, device, tmp_path):
    source = small()
    quantize_model(source, "mxfp4", skip="2")
    tensors = {**{name: x.numpy() for name, x in source.state_dict().items()}, **changes}
    path = save(tmp_path / "a.safetensors", {k: x for k, x in tensors.items() if x is not None})
    model = small(device)
    before = snapshot(model)
    with pytest.raises(CheckpointError, match=message):
        load_quantized(path, model=model, dtype=torch.float16)
    assert snapshot(model) == before


def test_what_is_left_on_the_meta_device_is_an_error(tmp_path):
    safetensors.torch.save_file(small().state_dict(), path := tmp_path / "a.safetensors")
    model = small("meta")
    model.register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    model.mask = torch.ones(3, device="meta")
    with pytest.raises(CheckpointError, match=r"meta device mask.*rebuilds the meta buffer table"):
        load_quantized(path, model=model)
    model.table = model.mask = torch.arange(3)
    assert load_quantized(path, model=model).table.tolist() == [0, 1, 2]

    folder = converted("llama", "mxfp4", tmp_path)
    with torch.device("meta"):
        model = tiny("llama")
        model.model.norm.register_buffer("table", torch.ones(3), persistent=False)
    with pytest.raises(CheckpointError, match=r"meta buffer model\.norm\.table"):
        load_quantized(folder, model=model)


def test_parameters_stay_the_objects_that_an_optimizer_holds(tmp_path):
    source, model = small(), small()
    safetensors.torch.save_file(source.state_dict(), path := tmp_path / "a.safetensors")
    bias = model[0].bias.requires_grad_(False)
    assert load_quantized(path, model=model)[0].bias is bias
    assert torch.equal(bias, source[0].bias)
    assert not bias.requires_grad


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, r"no place for model\.layers\.1\."),
        ({"num_hidden_layers": 3}, r"lacks model\.layers\.2\."),
        ({"num_local_experts": 3}, r"shapes differ in .*gate\.weight"),
        ({"architectures": None}, "names its architecture"),
        ({"architectures": ["pipeline"]}, "doesn't have"),
    ],
)
def test_a_config_that_does_not_fit(changes, message, tmp_path):
    path = converted("mixtral", "fp8", tmp_path) / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
    with pytest.raises(CheckpointError, match=message):
        load_quantized(path.parent)


def test_a_base_model_does_without_the_head(tmp_path):
    folder = converted("mixtral", "fp8", tmp_path)
    with pytest.warns(CheckpointWarning, match="no use for lm_head.weight"):
        model = load_quantized(folder, model=tiny("mixtral").model)
    assert np.array_equal(model.norm.weight.detach(), Checkpoint(folder)["model.norm.weight"])
