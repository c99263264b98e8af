"""Damages good checkpoints at random. Each must then be read, or refused with a CheckpointError.

`python -m tests.checkpoints.fuzz SECONDS [FIRST_SEED]` runs under caps on memory and on each case's
time, and prints the seeds that fail.
"""

import copy
import json
import math
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import safetensors

from lowbit import quantize
from lowbit.checkpoints import Checkpoint, CheckpointError, inspect
from lowbit.checkpoints._convert import TARGETS
from lowbit.checkpoints._safetensors import DTYPES, bits_of
from tests.checkpoints.files import convert, header_and_data, normal, raw, small_model
from tests.checkpoints.test_layouts import LAYOUTS, in_layer

MOST_BYTES, MOST_SECONDS = 2**30, 5
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SIZES = [0, 0, 1, 1, 2, 3, 4, 16, 24, 32, 40, 128, 200, 320]
VALUES = [
    *(None, True, -1, 0, 1, 32, 0.5, math.nan, math.inf, 2**31, 2**55, 2**63, 10**400),
    *("", "\0", "\ud800", "\x1b[2J", "x" * 5000, "128x128", "9" * 5000 + "x1", "²x²", "dense"),
    *("gpt_oss", "gpt2", "fp8", "bfloat16", "float32", "F4", "{}", '{"version": 1}', "[" * 3000),
    *("../x.safetensors", "a/b.safetensors", "./" + SHARDS[0], "x" * 300 + ".safetensors"),
    *(
        [],
        {},
        [[]],
        [0],
        [0, 2**55],
        [2**55, 0],
        [1] * 32,
        [1] * 33,
        [2**61, 2**61],
        [1, 1],
        [1, 32],
    ),
    {"weights": {"group_size": 1}},
    json.loads("[" * 900 + "]" * 900),
]
KEYS = [
    *("__metadata__", "lowbit", "_quantization_metadata", "quantization_config", "config_groups"),
    *("weight_block_size", "quant_method", "sparsity_config", "model_type", "dtype", "text_config"),
]
LEAVES = [
    *("weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_scale_2", "scale"),
    *("weight_global_scale", "weight_zero_point", "weight_shape", "weight_blocks", "weight_scales"),
    *("scale_weight", "input_scale", "comfy_quant", "scaled_fp8", "blocks", "scales", "_packed"),
    *("_scale", "_blocks", "_scales", "", "__metadata___packed", "__metadata___scale"),
]
GOOD = [(in_layer(tensors), config) for tensors, config, _ in LAYOUTS.values()]
GOOD.append((small_model(), {}))
GOOD.append((in_layer(quantize(normal(5, 37), "nvfp4").state_dict()), {}))


def change_tensors(rng, tensors):
    """The files stay valid, and the layouts don't. A tensor is [dtype, shape, bytes]."""
    name, kind = rng.choice(list(tensors)), rng.randrange(8)
    other, axis = rng.choice(["fc.", "fc.", "", "a.b."]) + rng.choice(LEAVES), rng.randrange(-2, 0)
    size = rng.choice(SIZES)
    if kind == 0:
        tensors[other] = tensors.pop(name)
    elif kind == 1:
        tensors[other] = [
            rng.choice(list(DTYPES)),
            rng.choices(SIZES[:7], k=rng.randrange(3)),
            b"\0",
        ]
    elif kind == 2:
        tensors[name][0] = rng.choice(list(DTYPES))
    elif kind == 3:
        tensors[name][1] = rng.choices(SIZES[:10], k=rng.randrange(4))
    elif kind == 4:
        tensors[name][2] = rng.choice([b"\0", b"\xff", b"\x7f", b"\1", rng.randbytes(64)])
    elif kind == 5:
        for tensor in tensors.values():
            tensor[1] = [size % 4, *tensor[1]] if axis == -1 else tensor[1][1:]
    else:
        for shape in (tensor[1] for tensor in tensors.values() if len(tensor[1]) > 1):
            shape[axis] = size
            if kind == 7 and size == 0:
                shape[-3 - axis] = 2**40


def change_json(rng, node):
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node))) if node else 0
        if not (node and isinstance(node[key], (dict, list)) and node[key] and rng.random() < 0.7):
            break
        node = node[key]
    value = rng.choice(VALUES)
    value = value if value is VALUES[-1] else copy.deepcopy(value)
    if isinstance(node, dict) and (not node or rng.random() < 0.3):
        node[rng.choice(KEYS)] = value
    elif node and rng.random() < 0.2:
        del node[key]
    elif node:
        node[key] = value


def change_bytes(rng, data):
    at = rng.randrange(min(len(data), rng.choice([8, 300, 10**6])))
    rest = rng.choice([data[at + 1 :], data[at + 1 :], data[at:], data[at + 9 :], b""])
    return data[:at] + rng.randbytes(rng.randrange(2)) + rest


def write_case(rng, folder):
    arrays, config = rng.choice(GOOD)
    entries = header_and_data(arrays)[0]
    tensors = {
        name: [entries[name]["dtype"], list(x.shape), x.tobytes()] for name, x in arrays.items()
    }
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        change_tensors(rng, tensors)
    headers, bodies, places = [{}, {}], [b"", b""], {}
    for name, (code, shape, data) in tensors.items():
        shard, size = rng.randrange(2), math.prod(shape) * bits_of(DTYPES[code]) // 8
        size = size if size < 2**20 else 0
        start, places[name] = len(bodies[shard]), SHARDS[shard]
        headers[shard][name] = {
            "dtype": code,
            "shape": shape,
            "data_offsets": [start, start + size],
        }
        bodies[shard] += (data * (size // len(data) + 1))[:size]
    config, index = {"model_type": "llama", **copy.deepcopy(config)}, {"weight_map": places}
    headers[0]["__metadata__"] = {"format": "pt"}
    if rng.random() < 0.4:
        change_json(rng, rng.choice([*headers, config, config, index]))
    files = dict(zip(SHARDS, map(raw, headers, bodies)))
    files["config.json"] = json.dumps(config).encode()
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    if rng.random() < 0.15:
        name = rng.choice(list(files))
        files[name] = change_bytes(rng, files[name])
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder if rng.random() < 0.8 else folder / SHARDS[0]


def assert_safetensors_agrees(path):
    """Its JSON parser is stricter than Python's, in the fields that mean nothing too."""
    header = json.loads(path.read_bytes()[8 : 8 + int.from_bytes(path.read_bytes()[:8], "little")])
    header.pop("__metadata__", None)
    if all(len(entry) == 3 for entry in header.values()):
        safetensors.deserialize(path.read_bytes())


def run_case(seed, folder):
    """How far it got. Any other exception than CheckpointError is a fault, and so is a warning."""
    rng = random.Random(seed)
    source, dest = write_case(rng, folder / "in"), folder / rng.choice(["out", "out.safetensors"])
    stage = "refused"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            shapes = {name: x.shape for name, x in Checkpoint(source).items()}
            if source.is_file():
                assert_safetensors_agrees(source)
            report = inspect(source, rng.choice([None, "fp16", "e4m3"]))
            json.loads(report.to_json())
            assert all(map(str.isprintable, str(report).split("\n")))
            stage = "read"
            convert(
                source, dest, rng.choice(TARGETS), rounding=rng.choice(["nearest", "stochastic"])
            )
        except CheckpointError as error:
            message = str(error)
        else:
            assert {name: x.shape for name, x in Checkpoint(dest).items()} == shapes
            for path in dest.glob("*.safetensors") if dest.is_dir() else [dest]:
                safetensors.deserialize(path.read_bytes())
            return "converted"
    assert message.isprintable()
    assert [path.name for path in folder.iterdir()] == ["in"]
    return stage


def main(seconds, seed=0):
    def too_slow(*_):
        raise RuntimeError(f"over {MOST_SECONDS} seconds")

    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, too_slow)
    outcomes, end = Counter(), time.monotonic() + seconds
    while time.monotonic() < end:
        folder = Path(tempfile.mkdtemp(prefix="lowbit-fuzz-"))
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        try:
            outcomes[run_case(seed, folder)] += 1
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            fault = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
            if fault not in outcomes:
                print(f"seed {seed}: {fault}: {ascii(str(error))[:300]}", flush=True)
            outcomes[fault] += 1
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            shutil.rmtree(folder)
        seed += 1
    print(dict(outcomes))
    return bool(outcomes.keys() - {"refused", "read", "converted"})


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
