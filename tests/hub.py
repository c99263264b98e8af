"""The Hugging Face Hub, from which some tests download small public models."""

import contextlib
import functools

import pytest


@functools.cache
def is_reachable():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError:
        return False
    return True


def require():
    if not is_reachable():
        pytest.skip("downloads a model, and the Hugging Face Hub can't be reached")


@contextlib.contextmanager
def downloading(name):
    """Skip the test if the block can't download the model, as a mirror may hold only some."""
    require()
    try:
        yield
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded: {error}")
