"""Converts a language model, loads it packed, and generates text beside the bf16 model.

    python examples/generate.py [SCHEME ...] [--model NAME] [--prompt TEXT] [--text FILE]

It needs torch and transformers, and downloads the model (550 MB) the first time.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from lowbit.checkpoints import CheckpointWarning, convert
from lowbit.torch_backend import load_quantized

TEXT = Path("/usr/share/common-licenses/GPL-3")  # As Debian and Ubuntu ship it.


def models(name, schemes):
    yield "bf16", AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for scheme in schemes:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore", CheckpointWarning)  # These are about other loaders.
            convert(name, Path(folder) / scheme, scheme)
            model = load_quantized(Path(folder) / scheme, dtype=torch.bfloat16)
        yield scheme, model


def generate(model, prompt, count):
    """The new tokens, and how many came in a second."""
    start = time.perf_counter()
    tokens = model.generate(
        **prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0
    )
    return tokens[0, -count:], count / (time.perf_counter() - start)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("schemes", nargs="*", default=["fp8_row", "nvfp4"])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompt", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--text", type=Path, default=TEXT, help="for the perplexity: 512 tokens")
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"there is no file {arguments.text}: name a text with --text")
    if arguments.tokens < 1:
        parser.error(f"--tokens must be at least 1, got {arguments.tokens}")

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompt = tokenizer(arguments.prompt, return_tensors="pt")
    text = arguments.text.read_text(encoding="utf-8")
    sample = tokenizer(text, return_tensors="pt", truncation=True, max_length=512).input_ids
    print(f"{'weights':<10} {'MiB':>6} {'tokens/s':>9} {'perplexity':>11}  text")
    for name, model in models(arguments.model, arguments.schemes):
        perplexity = model(sample, labels=sample).loss.exp().item()
        generate(model, prompt, 2)  # The first call is slower.
        tokens, speed = generate(model, prompt, arguments.tokens)
        size, words = model.get_memory_footprint() / 2**20, tokenizer.decode(tokens)
        print(f"{name:<10} {size:6.0f} {speed:9.1f} {perplexity:11.2f}  {words!r}", flush=True)


if __name__ == "__main__":
    main()
