"""What looking for overflow costs, beside the usual ways to do it."""

import contextlib
import copy
import io
import logging

import torch
import transformers
from transformers.debug_utils import DebugUnderflowOverflow

import lowbit
from benchmarks._timing import best_times, print_table

MODEL = "google/flan-t5-small"
LENGTHS = {"input_ids": 128, "labels": 16}


def detecting():
    rows = []
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for size in (2**18, 2**24):
            x = torch.randn(size).to(dtype)
            times = best_times(
                {
                    "torch": lambda x=x: bool(x.isnan().any()) or bool(x.isinf().any()),
                    "detect": lambda x=x: lowbit.detect_overflow(x),
                    "stats": lambda x=x: lowbit.tensor_stats(x, "e4m3"),
                }
            )
            ratios = [times["torch"] / times[name] for name in ("detect", "stats")]
            rows.append([str(dtype), size, size / times["detect"] / 1e9, *ratios])
    header = ["dtype", "elements", "Gelem/s", "detect_overflow", "tensor_stats"]
    print_table(
        "Speed over isnan().any() + isinf().any() (detect_overflow's target: 10)", header, rows
    )


def flan_t5():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError:
        print(f"\n{MODEL} could not be downloaded, so its shape is timed with random weights.")
    shape = {"d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}
    config = transformers.T5Config(**shape, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


def watching_torch(model):
    debugged = copy.deepcopy(model)
    DebugUnderflowOverflow(debugged)

    def debug(batch):
        with contextlib.redirect_stdout(io.StringIO()):
            debugged(**batch)

    rows = []
    for name, shape, labels, target in (
        ("4 x 128", (4, 128), 16, 1.3),
        ("a prompt", (1, 11), 6, 2.0),
    ):
        batch = {
            "input_ids": torch.randint(100, 30_000, shape),
            "labels": torch.randint(100, 30_000, (shape[0], labels)),
        }
        with torch.no_grad():
            times = best_times(
                {
                    "plain": lambda batch=batch: model(**batch),
                    "watch": lambda batch=batch: lowbit.watch(model)(**batch),
                    "peer": lambda batch=batch: debug(batch),
                },
                rounds=5 if shape[0] > 1 else 15,
            )
        plain = times.pop("plain")
        rows.append([name, plain * 1e3, target, *(time / plain for time in times.values())])
    header = ["input", "plain, ms", "target", "watch", "DebugUnderflowOverflow"]
    print_table(f"{MODEL} in float32, forward: time over the plain run's", header, rows)


def predicting_torch(model):
    batch = {name: torch.randint(100, 30_000, (4, n)) for name, n in LENGTHS.items()}
    rows = []
    for dtype in (torch.float16, torch.bfloat16):
        narrow = copy.deepcopy(model).to(dtype)
        with torch.no_grad():
            times = best_times(
                {
                    "wide": lambda: model(**batch),
                    "narrow": lambda narrow=narrow: narrow(**batch),
                    "fits": lambda dtype=dtype: lowbit.watch(model, fits=dtype)(**batch),
                    "drift": lambda dtype=dtype: lowbit.drift(model, dtype)(**batch),
                },
                rounds=3,
            )
        both = times["wide"] + times["narrow"]
        ratios = [times[name] / both for name in ("fits", "drift")]
        rows.append([str(dtype), times["wide"] * 1e3, times["narrow"] * 1e3, 1.5, *ratios])
    header = ["dtype", "wide, ms", "narrow, ms", "target", "watch(fits=)", "drift"]
    print_table(f"{MODEL}, 4 x 128: time over the plain wide and narrow runs'", header, rows)


def many_origins():
    x, calls = torch.tensor([300.0]).half(), {}
    for count in (0, 300, 3000):
        scope = {}
        exec("def f(x):\n    y = x + 1\n" + "    y = y + x * x\n" * count + "    return y", scope)
        calls[count] = lambda f=scope["f"]: lowbit.watch(f)(x)[1].first
    rows = [[count, time * 1e3] for count, time in best_times(calls, rounds=2).items()]
    print_table("watch, with an origin on each line", ["origins", "ms"], rows)


if __name__ == "__main__":
    logging.getLogger("torchao").setLevel(logging.ERROR)
    detecting()
    t5 = flan_t5()
    watching_torch(t5)
    predicting_torch(t5)
    many_origins()
