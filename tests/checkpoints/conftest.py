import pytest

from lowbit.checkpoints import _weights
from tests.checkpoints.files import convert, load, save, save_model, small_model


@pytest.fixture(params=["one slab", "many slabs"])
def slabs(request, monkeypatch):
    if request.param == "many slabs":
        monkeypatch.setattr(_weights, "SLAB", 1000)


@pytest.fixture
def model(tmp_path):
    folder = save_model(tmp_path / "model", small_model(), {"torch_dtype": "bfloat16"}, shards=2)
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture
def run(tmp_path):
    """Converts a file of these tensors, and gives the result and the stored tensors."""

    def run(tensors, to, **options):
        source, dest = save(tmp_path / "a.safetensors", tensors), tmp_path / "b.safetensors"
        return convert(source, dest, to, force=True, **options), load(dest)

    return run
