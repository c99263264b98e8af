"""`lowbit convert` on a sharded model of 5 GB: its peak memory, and its time against a plain copy.

The files take up to 12 GB in the temporary directory (TMPDIR), and are removed at the end.
`python -m benchmarks.checkpoints 1` takes 1 GB instead.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks._timing import print_table
from lowbit.checkpoints._safetensors import Entry, Writer

WIDTH, INNER, VOCABULARY, SHARDS = 4096, 11008, 32000, 3  # Llama 2 7B's, with fewer layers.
LAYER = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    **{"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH)},
    **{"mlp.down_proj": (WIDTH, INNER), "input_layernorm": (WIDTH,)},
}
CASES = {  # Each target, and its options.
    "fp8": [],
    "fp8_block": [],
    "mxfp4": [],
    "nvfp4": [],
    "fp8_row, stochastic": ["--rounding", "stochastic"],
    "mxfp8, with --errors": ["--errors"],
    "fp16": [],
}
BACK = ("nvfp4",)
# A child starts with its parent's peak memory, so a small process stands between.
MEASURE = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), usage.ru_utime + usage.ru_stime)
sys.exit(bool(status))
"""


def make_model(folder, gigabytes):
    """Returns the size of the largest tensor."""
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, WIDTH))
    while 2 * sum(map(math.prod, shapes.values())) < gigabytes * 1e9:
        number = len(shapes) // len(LAYER)
        shapes.update({f"model.layers.{number}.{name}": shape for name, shape in LAYER.items()})
    entries = [Entry(f"{name}.weight", "bfloat16", shape) for name, shape in shapes.items()]
    noise = np.random.default_rng(0).normal(0, 0.02, 2**22 + 1).astype(ml_dtypes.bfloat16)
    folder.mkdir()
    places = {}
    for number in range(SHARDS):
        shard, own = f"model-{number + 1:05}-of-{SHARDS:05}.safetensors", entries[number::SHARDS]
        with open(folder / shard, "wb") as file:
            writer = Writer(file, own, {"format": "pt"})
            for entry in own:
                places[entry.name] = shard
                for left in range(math.prod(entry.shape), 0, -noise.size):
                    writer.append(entry.name, noise[:left])
            os.fsync(file.fileno())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"}))
    return max(entry.nbytes for entry in entries)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def plain_copy(source, dest, nbytes):
    """Reads all of `source` and writes `nbytes`: the seconds until they are cached, and on disk."""
    buffer = memoryview(bytearray(2**21))
    start = time.perf_counter()
    for path in source.iterdir():
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    with open(dest, "wb", buffering=0) as file:
        while nbytes > 0:
            nbytes -= file.write(buffer[:nbytes])
        cached = time.perf_counter() - start
        os.fsync(file.fileno())
    synced = time.perf_counter() - start
    dest.unlink()
    return cached, synced


def command(*arguments):
    """Its seconds, its seconds of processor time and its peak memory."""
    start = time.perf_counter()
    lowbit = [sys.executable, "-m", "lowbit", *map(str, arguments)]
    peak, busy = subprocess.check_output([sys.executable, "-S", "-c", MEASURE, *lowbit]).split()
    return time.perf_counter() - start, float(busy), int(peak)


def row(title, source, dest, to, options=()):
    plain_copy(source, dest.with_name("copy"), 0)  # So that both find the source in the cache.
    seconds, busy, peak = command("convert", source, dest, "--to", to, *options)
    nbytes = size_of(dest)
    if to not in BACK:
        shutil.rmtree(dest)
    start = time.process_time()
    cached, synced = plain_copy(source, dest.with_name("copy"), nbytes)
    copying = time.process_time() - start
    ratios = [seconds / synced, seconds / cached, busy / copying]
    return [title, nbytes / 1e9, seconds, synced, *ratios, peak / 1e6]


def main(gigabytes=5):
    with tempfile.TemporaryDirectory(prefix="lowbit-benchmark-") as name:
        model, rows = Path(name, "model"), []
        largest = make_model(model, float(gigabytes))
        # A virtual machine is slow to give out memory that it has never used.
        plain_copy(model, Path(name, "copy"), size_of(model))
        for title, options in CASES.items():
            to = title.partition(",")[0]
            rows.append(row(f"bf16 to {title}", model, Path(name, to), to, options))
            if to in BACK:
                rows.append(row(f"{to} to bf16", Path(name, to), Path(name, "back"), "bf16"))
                shutil.rmtree(Path(name, to))
        print_table(
            f"lowbit convert on {size_of(model) / 1e9:.1f} GB in {SHARDS} shards, with start-up. "
            "A copy reads the source and writes as many bytes as the result has; like convert, it "
            "waits until they are on disk. Targets: at most 3 times the copy's time, and "
            f"{500 + 2 * largest / 1e6:.0f} MB.",
            [
                *("conversion", "GB written", "seconds", "copy's seconds"),
                *("/ copy", "/ copy that doesn't wait", "CPU time / copy's", "peak MB"),
            ],
            rows,
        )
        seconds, busy, peak = command("inspect", model, "--fits", "fp16")
        reading = plain_copy(model, Path(name, "copy"), 0)[0]
        print_table(
            "lowbit inspect --fits fp16 on the same model",
            ["seconds", "CPU seconds", "seconds to read it", "peak MB"],
            [[seconds, busy, reading, peak / 1e6]],
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
