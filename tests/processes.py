"""Runs a check in processes of its own: under torch.distributed, or with several JAX devices."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path


def _start(function, before, after, **environment):
    name = function.__name__
    code = f"{before}\nfrom {function.__module__} import {name}\n{name}()\n{after}"
    return subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent.parent,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def _finish(processes):
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)


def run_in_two_gloo_processes(function, folder):
    """Calls the module-level `function` in both, and fails if it raises in either."""
    before = (
        "import datetime, os, torch.distributed as d\n"
        f"d.init_process_group('gloo', {(folder / 'store').as_uri()!r}, world_size=2, "
        "rank=int(os.environ['RANK']), timeout=datetime.timedelta(seconds=120))"
    )
    after = "d.barrier(); d.destroy_process_group()"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    _finish([_start(function, before, after, RANK=r, GLOO_SOCKET_IFNAME=loopback) for r in "01"])


def run_with_four_jax_devices(function):
    _finish([_start(function, "", "", JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")])


def hiding(*packages):
    """A line of code after which those of them that are installed can't be imported."""
    installed = filter(importlib.util.find_spec, packages)
    return f"import sys; sys.modules.update({dict.fromkeys(installed)})"
