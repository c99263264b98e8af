"""Which files a model consists of, given a safetensors file, a folder or a Hugging Face name."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from lowbit._extras import require
from lowbit.checkpoints import _files
from lowbit.checkpoints._errors import CheckpointError, brief, some
from lowbit.checkpoints._files import JsonObject
from lowbit.checkpoints._safetensors import read_header

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
_USUAL_STEMS = ("model", "diffusion_pytorch_model")
_VARIANTS = ("fp16", "bf16", "fp32", "ema", "non_ema")  # As in model.fp16.safetensors.
_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})\.safetensors")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# Other copies of the weights, and what describes them. Beside new weights they would be stale.
_STALE = (
    *("*.safetensors", "*.index.json", MODELOPT_CONFIG, "recipe.yaml"),
    *("quant_config.json", "quantize_config.json", "quantization_*.json", ".quant_summary.txt"),
    *("*model*.bin", "weight.bin", "model*.pt", "optimizer.pt", "*.pth", "*.ckpt"),
    *("*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data", "*.gguf", "*.tflite", "*.mlmodel"),
)
_SUBMODULE = "[0-9]*_*"  # As sentence-transformers names the folders of a model's further layers.


class Source(NamedTuple):
    """`shards` and `index_file` are relative to `folder`. `listed` maps tensors to shards."""

    folder: Path
    shards: list[str]
    index_file: str | None = None
    listed: dict[str, str] = {}  # noqa: RUF012
    is_file: bool = False
    rest_of_index: JsonObject = {}  # noqa: RUF012

    @property
    def is_partial(self) -> bool:
        """Whether it is one shard of several."""
        match = _SHARD.fullmatch(self.shards[0])
        return self.is_file and match is not None and int(match[3]) > 1

    @property
    def stem(self) -> str:
        """Such as "model", for model-00001-of-00002.safetensors."""
        return _stem(self.index_file or self.shards[0])

    @property
    def owns_folder(self) -> bool:
        """The configs beside a lone file count only if its name shows that they belong together."""
        return not self.is_file or self.stem in _USUAL_STEMS

    @property
    def config(self) -> Path | None:
        path = self.folder / CONFIG
        return path if self.owns_folder and os.path.lexists(path) else None

    def unlisted(self) -> list[str]:
        """The folder's other files of tensors, but for those named as whole copies of the model."""
        own = set(self.shards)
        copies = ("consolidated", *(f"{self.stem}.{variant}" for variant in _VARIANTS))

        def is_empty(name: str) -> bool:
            with contextlib.suppress(CheckpointError):
                return not read_header(self.folder / name)[0]
            return False

        names = [] if self.is_file else _names(self.folder, SUFFIX)
        others = [name for name in names if name not in own and not name.startswith(copies)]
        return [name for name in others if not is_empty(name)]

    def would_be_hidden_by(self, path: Path) -> bool:
        """Loaders take one whole file before an index of the same name."""
        is_inside = str(path.parent) == os.path.realpath(self.folder)
        return is_inside and self.index_file == f"{path.name}.index.json"

    def other_files(self) -> tuple[list[str], list[str]]:
        """Those that a converted model carries over, and those that it leaves behind."""
        carried: list[str] = []
        left: list[str] = []
        own = {*self.shards, self.index_file, CONFIG}

        def visit(folder: Path, keeps_weights: bool) -> None:
            for path in sorted(folder.iterdir()):
                name = path.relative_to(self.folder).as_posix()
                if name in own or (path.name.startswith(".") and path.is_dir()):
                    continue
                is_stale = any(fnmatchcase(path.name, pattern) for pattern in _STALE)
                if path.is_dir() and not path.is_symlink():
                    is_submodule = keeps_weights or fnmatchcase(name, _SUBMODULE)
                    if is_submodule or not _names(path, SUFFIX):
                        visit(path, is_submodule)
                    elif not any(shard.startswith(f"{name}/") for shard in self.shards):
                        left.append(f"{name}/")
                elif path.is_file() and (keeps_weights or not is_stale):
                    carried.append(name)
                else:
                    left.append(name)

        if not self.is_file:
            visit(self.folder, False)
        return carried, left


def locate(source: str | os.PathLike[str], revision: str | None, whole: bool) -> Source:
    """With `whole`, a download brings the tokenizer and the other files too."""
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))
    if text and os.path.lexists(path):
        if revision is not None:
            raise CheckpointError(f"a revision is for a Hugging Face name, and {path} is a path")
        if os.path.isdir(path):
            return _in_folder(path)
        if path.name.endswith(INDEX_SUFFIX):
            return _from_index(path.parent, path.name)
        return Source(path.parent, [path.name], is_file=True)
    is_name = isinstance(source, str) and _HUB_NAME.fullmatch(text)
    if not is_name or text.endswith((SUFFIX, ".json", *_PICKLES)):
        raise CheckpointError(f"{text or repr(text)}: there is no such file or folder")
    return _in_folder(_download(text, revision, whole))


def _names(folder: Path, suffixes: str | tuple[str, ...]) -> list[str]:
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise CheckpointError(f"{folder} can't be read: {error.strerror}") from error
    return sorted(name for name in names if name.endswith(suffixes) and not name.startswith("."))


def _stem(name: str) -> str:
    match = _SHARD.fullmatch(name)
    return match[1] if match else name.removesuffix(INDEX_SUFFIX).removesuffix(SUFFIX)


def _in_folder(folder: Path) -> Source:
    names = _names(folder, (SUFFIX, INDEX_SUFFIX))
    if not names:
        raise CheckpointError(f"{folder} has no safetensors file{_hint(_files_under(folder))}")
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX)]
    stems = sorted({_stem(name) for name in names})
    choices = [stem for stem in _USUAL_STEMS if stem in stems][:1] or list(map(_stem, indexes))
    if len(choices or stems) > 1:
        raise CheckpointError(f"{folder} has several models ({some(names)}): name the file to read")
    stem = (choices or stems)[0]
    if stem + SUFFIX in names:  # Before an index, as in transformers.
        return Source(folder, [stem + SUFFIX])
    if stem + INDEX_SUFFIX in names:
        return _from_index(folder, stem + INDEX_SUFFIX)
    matches = [match for match in map(_SHARD.fullmatch, names) if match and match[1] == stem]
    if {int(match[3]) for match in matches} != {len({int(match[2]) for match in matches})}:
        raise CheckpointError(
            f"{folder} is missing a shard: it has no index, and only "
            f"{some([match[0] for match in matches])}"
        )
    return Source(folder, [match[0] for match in matches], stem + INDEX_SUFFIX)


def _files_under(folder: Path) -> list[str]:
    deeper = (path for depth in (1, 2, 3) for path in folder.glob("*/" * depth + f"*{SUFFIX}"))
    return [*_names(folder, ""), *(path.relative_to(folder).as_posix() for path in deeper)]


def _hint(files: Sequence[str], download: str = "") -> str:
    if parts := sorted({name.rpartition("/")[0] for name in files if name.endswith(SUFFIX)} - {""}):
        return f" of its own, but its subfolders ({some(parts, 8)}) do: {download}name one of those"
    if pickles := [name for name in files if name.endswith(_PICKLES)]:
        return f", and lowbit never opens a pickle ({some(pickles)}): save the model as safetensors"
    return ""


def _read_index(path: Path) -> tuple[JsonObject, dict[str, str]]:
    """The rest of the index, and each tensor's shard."""
    index = _files.read_json(path, unique=True)
    listed = index.pop("weight_map", None)
    if not isinstance(listed, dict) or not listed or not _files.are_text(listed.values()):
        raise CheckpointError(
            f"{path} must have a weight_map from tensors to file names, got {brief(listed)}"
        )
    shards = {}
    for shard in dict.fromkeys(listed.values()):
        # By its text, not by where it leads: the Hugging Face cache links every file elsewhere.
        relative = PurePosixPath(shard)
        if relative.is_absolute() or ".." in relative.parts or re.search(r"[\\\0]|^\w:", shard):
            raise CheckpointError(f"{path} names the shard {shard}, which is outside its folder")
        if not shard.endswith(SUFFIX):
            raise CheckpointError(f"{path} names the shard {shard}, which is not a {SUFFIX} file")
        shards[shard] = str(relative)
    return index, {name: shards[shard] for name, shard in listed.items()}


def _from_index(folder: Path, index: str) -> Source:
    rest, listed = _read_index(folder / index)
    shards = sorted(set(listed.values()))
    if missing := [shard for shard in shards if not os.path.lexists(folder / shard)]:
        raise CheckpointError(
            f"{folder} is missing the shard {some(missing)}, which {index} names: download or "
            "copy the model again"
        )
    return Source(folder, shards, index, listed, rest_of_index=rest)


@contextlib.contextmanager
def _asking_for(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors, and its HTTP client's, have no common base.
        lines = [line for line in str(error).splitlines() if line.strip()]
        raise CheckpointError(
            f"{name} is no file or folder, and can't be fetched from Hugging Face: "
            f"{' '.join(lines[:2]) or type(error).__name__}"
        ) from error


def _download(name: str, revision: str | None, whole: bool) -> Path:
    """Fetches one copy of the weights: a repository may hold several, in many formats."""
    require("huggingface_hub", "cli", f"{name} is no file or folder, and downloading it")
    import huggingface_hub

    def fetch(wanted: list[str] | None, unwanted: list[str] | None = None) -> Path:
        with _asking_for(name):
            folder = huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted or []
            )
        return Path(folder)

    usual = [stem + suffix for stem in _USUAL_STEMS for suffix in (SUFFIX, INDEX_SUFFIX)]
    folder = fetch([CONFIG, MODELOPT_CONFIG, *usual])
    revision = folder.name  # The commit, so that all files come from the same one.
    found = [each for each in usual if (folder / each).exists()]
    if not found:
        fetch([f"*{SUFFIX}", f"*{INDEX_SUFFIX}"], ["*/*"])
        if not _names(folder, (SUFFIX, INDEX_SUFFIX)):
            with _asking_for(name):
                files = huggingface_hub.list_repo_files(name, revision=revision)
            download = f"download one with `hf download {name} --include 'SUBFOLDER/*'`, and "
            raise CheckpointError(f"{name} has no safetensors file{_hint(files, download)}")
    elif found[0].endswith(INDEX_SUFFIX):
        fetch(sorted(set(_read_index(folder / found[0])[1].values())))
    if whole:
        fetch(None, [*_STALE, *[f"*/{pattern}" for pattern in _STALE]])
        if (folder / "modules.json").exists():
            fetch([f"{_SUBMODULE}/*"])
    return folder
