"""What gpt_torch.py and gpt_jax.py share: the text, the sizes, the runs, the table and the chart.

The text is the part of Python's language reference that comes with the interpreter.
"""

import argparse
import math
from pydoc_data.topics import topics

import numpy as np

LAYERS, WIDTH, HEADS, CONTEXT, VOCABULARY = 2, 64, 4, 16, 128
STEPS, BATCH, LEARNING_RATE, WEIGHT_DECAY = 500, 24, 6e-3, 0.01
SMOOTHING = 20  # Steps that each point of the chart averages.

RECIPES = ["fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp4", "nvfp4"]
# The recipe and the optimizer's `state_bits` of each run.
RUNS = {
    "float32": (None, None),
    **{name: (name, None) for name in RECIPES},
    "state_bits=8": (None, 8),
}


def data(seed):
    """The batches of characters for training, and one to validate on. Rows are CONTEXT + 1 long."""
    # Some topics repeat others' paragraphs, which must not land on both sides.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    text = "\n".join(" ".join(part.split()) for part in paragraphs).encode("ascii", "replace")
    count = len(text) // (CONTEXT + 1)
    rows = np.frombuffer(text, np.uint8, count * (CONTEXT + 1)).reshape(count, -1).astype(np.int32)
    held_out = np.arange(count) % 32 == 0
    training = rows[~held_out]
    order = np.random.default_rng(seed).permutation(len(training))
    return training[np.resize(order, (STEPS, BATCH))], rows[held_out]


def schedule():
    """The learning rate of each step: a warm-up over the first tenth, and a cosine down to 0."""
    shares = (np.arange(STEPS) + 0.5) / STEPS
    return LEARNING_RATE * np.minimum(10 * shares, 1) * (1 + np.cos(math.pi * shares)) / 2


def main(framework, train):
    """`train(recipe, state_bits, seed)` gives each step's loss, and the final validation loss."""
    parser = argparse.ArgumentParser(description=f"Trains a tiny GPT in {framework} in few bits.")
    parser.add_argument("--runs", nargs="+", choices=list(RUNS)[1:], default=list(RUNS)[1:])
    parser.add_argument("--seeds", type=int, choices=range(1, 11), default=3, metavar="1..10")
    parser.add_argument("--plot", default=f"gpt_{framework.lower()}.png", help="the chart's file")
    options = parser.parse_args()

    from matplotlib.figure import Figure

    curves, finals = {}, {}
    print(f"{'run':<13} validation loss (range)   over float32 of the same seed (range)")
    for name in dict.fromkeys(["float32", *options.runs]):
        results = [train(*RUNS[name], seed) for seed in range(options.seeds)]
        curves[name], finals[name] = (np.array(each) for each in zip(*results))
        loss, excess = finals[name], finals[name] / finals["float32"] - 1
        print(
            f"{name:<13} {loss.mean():.3f} ({loss.min():.3f} to {loss.max():.3f})    "
            f"{excess.mean():+.2%} ({excess.min():+.2%} to {excess.max():+.2%})",
            flush=True,
        )
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(f"A tiny GPT in {framework}, seeds: {options.seeds}")
    _draw(*figure.subplots(1, 2), curves, finals)
    figure.savefig(options.plot, dpi=100)
    print(f"wrote {options.plot}")


def _draw(left, right, curves, finals):
    for place, name in enumerate(curves):
        smooth = np.convolve(curves[name].mean(0), np.ones(SMOOTHING) / SMOOTHING, "valid")
        (line,) = left.plot(np.arange(len(smooth)) + SMOOTHING, smooth, label=name, linewidth=1)
        excess = 100 * (finals[name] / finals["float32"] - 1)
        right.plot(excess, [place] * len(excess), "o", color=line.get_color(), alpha=0.7)
    left.set(xlabel="step", ylabel="training loss, nats a character")
    left.legend(ncols=2)
    right.set_yticks(range(len(curves)), list(curves))
    right.set(xlabel="final validation loss over float32's, %", ylim=(len(curves) - 0.5, -0.5))
    right.grid(axis="x")
