"""Runs a check in processes of its own: under torch.distributed, or with several JAX devices."""

import datetime
import importlib
import importlib.util
import multiprocessing
import os
import sys

# Most of a new process's time would go to these imports. So one server makes them, and forks.
# It has imported nothing of lowbit's, and has run nothing.
_FRAMEWORKS = ["jax", "torch._dynamo", "torch.distributed.tensor", "transformers.modeling_utils"]


def _child(environment, function, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


def run(*calls, fresh=False):
    """Makes each call, a function and its arguments, in a process. True if none of them raised.

    A `fresh` process has imported nothing, as a user's has not.
    """
    multiprocessing.set_forkserver_preload(_FRAMEWORKS)
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    processes = [context.Process(target=_child, args=(dict(os.environ), *call)) for call in calls]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(timeout=900)
        return all(process.exitcode == 0 for process in processes)
    finally:
        for process in processes:
            process.kill()


def _as_rank(rank, store, module, name):
    import torch.distributed as dist

    os.environ.update(
        RANK=str(rank), GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
    )
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store.as_uri(), world_size=2, rank=rank, timeout=timeout)
    getattr(importlib.import_module(module), name)()
    dist.barrier()
    dist.destroy_process_group()


def run_in_two_gloo_processes(function, folder):
    """Calls the module-level `function` in both, and fails if it raises in either."""
    arguments = folder / "store", function.__module__, function.__name__
    assert run((_as_rank, 0, *arguments), (_as_rank, 1, *arguments)), "see the captured stderr"


def _with_four_devices(module, name):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)  # Before the module can make an array.
    jax.config.update("jax_disable_most_optimizations", True)  # LLVM's have no part in sharding.
    getattr(importlib.import_module(module), name)()


def run_with_four_jax_devices(function):
    call = _with_four_devices, function.__module__, function.__name__
    assert run(call), "see the captured stderr"


def hiding(*packages):
    """A line of code after which those of them that are installed can't be imported."""
    installed = filter(importlib.util.find_spec, packages)
    return f"import sys; sys.modules.update({dict.fromkeys(installed)})"
