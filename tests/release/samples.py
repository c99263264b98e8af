"""The reports that a release wrote as JSON."""

import json

import numpy as np

import lowbit
from tests.checkpoints import files

# A report names lines of its caller's file, so this code has a file name and lines of its own.
MODEL = """\
def overflowing(x):
    square = x * x
    return square - square

def vanishing(x):
    return x * x * x
"""
INPUTS = {"overflowing": [2.0, 300.0, -512.0, 0.5], "vanishing": [2.0**-10, 2.0**-11, 2.0**-9]}


def reports(framework):
    """For each function, the report of a run in float16, and its prediction from float32."""
    functions, found = {"__name__": "model"}, {}
    exec(compile(MODEL, "model.py", "exec"), functions)
    for name, values in INPUTS.items():
        for dtype, fits in (("float16", None), ("float32", "fp16")):
            x = framework.array(np.array(values, dtype))
            _, report = lowbit.watch(functions[name], fits=fits)(x)
            found[f"{name} in {dtype}"] = json.loads(report.to_json())
    return found


def inspections(folder):
    tensors = {
        "large": np.float32([[1, -(2**17)], [0, 3]]),
        "small": np.float32([2**-30, 2**-40, 2**-20]),
        "broken": np.float16([np.nan, np.inf, 2]),
        "zeros": np.zeros(2, files.BF16),
        "steps": np.int32([1, 2]),
    }
    source, found = files.save(folder / "model.safetensors", tensors), {}
    for fits in (None, "fp16"):
        content = json.loads(lowbit.checkpoints.inspect(source, fits).to_json())
        found[f"fits={fits}"] = {**content, "source": content["source"].replace(str(folder), "")}
    return found


def losses(released, today, path=""):
    """Where today's JSON lacks a released field or value. It may have more fields."""
    if isinstance(released, dict) and isinstance(today, dict):
        found = [f"{path}/{key} is gone" for key in released if key not in today]
        pairs = [(key, released[key], today[key]) for key in released if key in today]
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        found, pairs = [], [(place, *pair) for place, pair in enumerate(zip(released, today))]
    else:
        same = type(released) is type(today) and released == today
        return [] if same else [f"{path} was {released!r}, and is {today!r}"]
    return found + [loss for key, old, new in pairs for loss in losses(old, new, f"{path}/{key}")]
