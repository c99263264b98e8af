"""Makes and reads checkpoints without lowbit."""

import json
import warnings

import ml_dtypes
import numpy as np
import safetensors

from lowbit import checkpoints

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E8M0 = ml_dtypes.float8_e8m0fnu
SCHEMES = ("fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp6", "mxfp4", "nvfp4")
DTYPES = {"bf16": BF16, "fp16": np.float16, "fp32": np.float32}
# The two weights of `small_model` that are quantized by default.
FIRST, TENTH = "model.layers.1.mlp.up_proj.weight", "model.layers.10.mlp.up_proj.weight"
CODES = {
    **{"BF16": BF16, "F16": np.float16, "F32": np.float32, "F64": np.float64, "C64": np.complex64},
    **{"F8_E4M3": E4M3, "F8_E5M2": E5M2, "F8_E8M0": E8M0, "BOOL": np.bool_, "U8": np.uint8},
    **{"I8": np.int8, "I32": np.int32, "I64": np.int64, "U64": np.uint64, "U32": np.uint32},
}
_CODE_OF = {np.dtype(dtype): code for code, dtype in CODES.items()}


def raw(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def header_and_data(tensors, metadata=None):
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, x in tensors.items():
        offsets = [len(data), len(data) + x.nbytes]
        header[name] = {"dtype": _CODE_OF[x.dtype], "shape": list(x.shape), "data_offsets": offsets}
        data += x.tobytes()
    return header, data


def save(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(raw(*header_and_data(tensors, metadata)))
    return path


def save_model(folder, tensors, config=None, shards=1):
    """The tensors are dealt out in turn, so a weight and its scale land in different shards."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **(config or {})}))
    if shards == 1:
        save(folder / "model.safetensors", tensors)
        return folder
    places = {}
    for number in range(shards):
        shard, names = (
            f"model-{number + 1:05}-of-{shards:05}.safetensors",
            [*tensors][number::shards],
        )
        save(folder / shard, {name: tensors[name] for name in names})
        places.update(dict.fromkeys(names, shard))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def load(path):
    """The stored tensors of a file or a folder, as the safetensors package parses them."""
    return {
        name: np.frombuffer(view["data"], CODES[view["dtype"]]).reshape(view["shape"])
        for file in (sorted(path.glob("*.safetensors")) if path.is_dir() else [path])
        for name, view in safetensors.deserialize(file.read_bytes())
    }


def contents(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def normal(*shape, dtype=np.float32, seed=0):
    """Rows and columns of many magnitudes, so that a scale in the wrong place shows."""
    rng = np.random.default_rng([seed, *shape])
    spread = 2.0 ** (rng.integers(-3, 3, (*shape[:-1], 1)) + rng.integers(-2, 2, shape[-1]))
    return (rng.standard_normal(shape) * spread).astype(dtype)


def small_model():
    return {
        "model.embed_tokens.weight": normal(10, 64, dtype=BF16),
        "model.layers.1.mlp.up_proj.weight": normal(96, 64, dtype=BF16),
        "model.layers.1.mlp.up_proj.bias": normal(96, dtype=BF16),
        "model.layers.10.mlp.up_proj.weight": normal(96, 64, dtype=BF16, seed=1),
        "model.norm.weight": normal(64, dtype=BF16),
        "lm_head.weight": normal(10, 64, dtype=BF16, seed=1),
    }


def convert(*arguments, **options):
    """The result has the text of the warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", checkpoints.CheckpointWarning)
        return checkpoints.convert(*arguments, **options)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def converted(result):
    return [tensor.name for tensor in result.tensors if tensor.reason is None]
