"""Compiles the kernels of ordinary calls for a GPU that need not be there, and describes them.

``python -m tests.triton.compiling "90:quantize mxfp4"`` prints JSON. It is a program of its own, as
a process that interprets kernels can't compile them. The calls go through Triton's own launch, up
to the point where it would run.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import lowbit
from lowbit._op import Call
from lowbit.layers._rotation import ROTATE, Rotation
from lowbit.overflow._ops import survey
from lowbit.overflow._stats import question
from lowbit.torch_backend import _triton
from lowbit.torch_backend._tensors import TENSORS
from lowbit.torch_backend._triton import _launch
from lowbit.torch_backend.optim import SGD, AdamW
from tests.triton.common import only_kernels

X = torch.zeros(256, 4096, dtype=torch.bfloat16)
RAGGED = lowbit.Scheme(lowbit.Format(2, 2, specials="finite"), (3, 5), "bf16")
RANDOM = {"rounding": "stochastic", "key": 1}


def step(kind, dtype=torch.bfloat16, **options):
    parameter = torch.nn.Parameter(X.to(dtype))
    parameter.grad = X.to(dtype)
    kind([parameter], **options).step()


def packed(scheme):
    with mock.patch.object(_triton, "run", return_value=True):
        return lowbit.quantize(X, scheme)


def gradient(scheme):
    x = X[:2].clone().requires_grad_()
    with mock.patch.object(_triton, "run", return_value=True):
        y = lowbit.linear(x, packed(scheme))
    y.backward(torch.ones_like(y))


CALLS = {
    "stochastic encode": lambda: lowbit.encode(X, "e4m3", **RANDOM),
    "strided encode": lambda: lowbit.encode(
        X.view(4, -1, 64)[:, ::2].mT, "fp16", offset=3, **RANDOM
    ),
    "encode float64": lambda: lowbit.encode(X.double(), "e8m0", rounding="up"),
    "decode": lambda: lowbit.decode(X.view(torch.uint8), "e4m3", dtype="bf16"),
    "round_to": lambda: lowbit.round_to(X.half(), "e2m1"),
    "random_bits": lambda: torch.vmap(lambda key: lowbit.random_bits(X, key=key))(torch.arange(2)),
    "quantize fp8": lambda: lowbit.quantize(X, "fp8"),
    "quantize fp8_row": lambda: lowbit.quantize(X, "fp8_row"),
    "quantize fp8_row transposed": lambda: lowbit.quantize(X.T, "fp8_row", scale_rule="ceil"),
    "quantize fp8_block": lambda: lowbit.quantize(X, "fp8_block"),
    "quantize mxfp8": lambda: lowbit.quantize(X, "mxfp8"),
    "quantize mxfp6": lambda: lowbit.quantize(X.half(), "mxfp6"),
    "quantize mxfp4 mse": lambda: lowbit.quantize(X, "mxfp4", scale_rule="mse"),
    "quantize nvfp4": lambda: lowbit.quantize(X, "nvfp4", **RANDOM),
    "quantize a scalar": lambda: lowbit.quantize(X[0, 0], "fp8", **RANDOM),
    "quantize ragged": lambda: lowbit.quantize(X[:7, :9], RAGGED, **RANDOM),
    "quantize columns": lambda: lowbit.quantize(X[:1].double(), lowbit.Scheme("fp16", (None, 1))),
    "quantize examples": lambda: torch.vmap(lambda x: lowbit.quantize(x, "nvfp4").codes)(X),
    "dequantize ragged": lambda: packed(RAGGED).dequantize("float64"),
    "linear ragged": lambda: lowbit.linear(X[:3].half(), packed(RAGGED)),
    "fake_quantize mxfp4": lambda: lowbit.fake_quantize(X, "mxfp4", **RANDOM),
    "fake_quantize nvfp4 transposed": lambda: lowbit.fake_quantize(X, "nvfp4", 0),
    "dequantize fp8_block": lambda: packed("fp8_block").dequantize(),
    "dequantize mxfp6": lambda: packed("mxfp6").dequantize("float16"),
    "dequantize nvfp4": lambda: packed("nvfp4").dequantize(),
    "AdamW": lambda: step(AdamW),
    "AdamW in float16": lambda: step(AdamW, torch.float16, amsgrad=True),
    "AdamW in 8 bits": lambda: step(AdamW, state_bits=8),
    "SGD": lambda: step(SGD, momentum=0.9),
    "detect_overflow": lambda: survey(TENSORS, X, (1, 99)),
    "tensor_stats": lambda: survey(TENSORS, X, question("bfloat16", lowbit.E4M3)[0]),
    "tensor_stats of float64": lambda: survey(TENSORS, X.double(), question("float64", None)[0]),
    "rotate": lambda: TENSORS._run(ROTATE, Call(Rotation(16), [X, torch.ones(16)])),
    "linear fp8_row": lambda: lowbit.linear(X[:1], packed("fp8_row"), X[0, :256]),
    "linear mxfp4": lambda: lowbit.linear(X[:8], packed("mxfp4")),
    "linear nvfp4 backward": lambda: gradient("nvfp4"),
}


class Launches(TorchDispatchMode):
    """Lists torch's own operations that would launch a kernel."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.found.append({"name": str(op)})
        return op(*args, **(kwargs or {}))


def described(kernel):
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "name": kernel.name,
        "target": re.search(r"\.target sm_(\d+)", kernel.asm["ptx"])[1],
        "instructions": sorted(
            set(re.findall(r"^\s+(?:@\S+ )?([a-z][\w.:]+)\s", kernel.asm["ptx"], re.M))
        ),
        "asserts": "__assertfail" in kernel.asm["ptx"],
        "left_to_triton": re.findall(r"tt\.precise_\w+", kernel.asm["ttir"]),
        "shared": kernel.metadata.shared,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
    }


def launches(architecture, name):
    import triton
    from triton.backends.compiler import GPUTarget

    found, run, write = [], _triton.run, _launch.kernel.__wrapped__
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", architecture, 32))

    class Compiling:
        def __init__(self, *key):
            self.kernel = write(*key)

        def __getitem__(self, grid):
            def compile_only(*arguments, **options):
                with _disable_current_modes():
                    found.append(described(self.kernel.warmup(*arguments, grid=grid, **options)))

            return compile_only

    def counted(*arguments):
        with Launches(found):
            return run(*arguments)

    triton.runtime.driver.set_active(driver)
    compiling = mock.patch.object(_launch, "kernel", Compiling)
    with only_kernels("cpu"), compiling, mock.patch.object(_triton, "run", counted):
        CALLS[name]()
    return found


if __name__ == "__main__":
    cases = [each.split(":") for each in sys.argv[1:]]
    print(json.dumps([launches(int(architecture), name) for architecture, name in cases]))
