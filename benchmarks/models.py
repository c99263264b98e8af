"""Packed language models against bf16 ones: `generate` on one thread, and the memory of loading.

It downloads two models (820 MB), and reads Linux's /proc for the memory.
`python -m benchmarks.models NAME [SCHEME ...]` takes one model instead.
"""

import functools
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

from benchmarks._timing import best_times, print_table
from lowbit.checkpoints import CheckpointWarning, convert
from lowbit.torch_backend import load_quantized, quantize_model

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
SCHEMES = ("fp8_row", "nvfp4")
PROMPT, NEW_TOKENS = torch.arange(100, 108)[None], 24
# In a process of its own, whose peak until then is what its imports take.
MEASURE = """
import re, sys, torch, transformers
from lowbit.torch_backend import load_quantized

def memory(kind):
    return 1024 * int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

getattr(transformers, transformers.AutoConfig.from_pretrained(sys.argv[1]).architectures[0])
before = memory("VmRSS")
model = load_quantized(sys.argv[1], dtype=torch.bfloat16)
print((memory("VmHWM") - before) / model.get_memory_footprint())
"""


def generate(model):
    counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    mask = torch.ones_like(PROMPT)
    model.generate(PROMPT, attention_mask=mask, do_sample=False, pad_token_id=0, **counts)


def rows_for(name, schemes):
    def dense():
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    models, peaks = {("bf16", ""): dense()}, {}
    for scheme in schemes:
        models[scheme, "quantize_model"] = model = dense()
        quantize_model(model, scheme)
        with tempfile.TemporaryDirectory() as folder:
            convert(name, packed := Path(folder) / scheme, scheme)
            models[scheme, "load_quantized"] = load_quantized(packed, dtype=torch.bfloat16)
            peak = subprocess.check_output([sys.executable, "-c", MEASURE, packed])
            peaks[scheme, "load_quantized"] = float(peak)
    calls = {case: functools.partial(generate, model) for case, model in models.items()}
    times = best_times(calls, rounds=5)
    for case, model in models.items():
        size, speed = model.get_memory_footprint() / 2**20, NEW_TOKENS / times[case]
        yield [*case, size, speed, times["bf16", ""] / times[case], peaks.get(case, "")]


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", CheckpointWarning)  # These are about other loaders.
    transformers.logging.disable_progress_bar()
    header = ["weights", "by", "MiB", "tokens/s", "x bf16", "peak / model"]
    for name in sys.argv[1:2] or MODELS:
        rows = list(rows_for(name, sys.argv[2:] or SCHEMES))
        print_table(f"{name}: {NEW_TOKENS} tokens after {PROMPT.numel()}", header, rows)


if __name__ == "__main__":
    main()
