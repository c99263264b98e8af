"""Records a release. With its build installed, run ``python -m tests.release.record NAME``."""

import io
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

import lowbit
from tests.frameworks import FRAMEWORKS
from tests.release import STORED, keyed, programs, samples, surface


def as_json(content, depth=2):
    """One line for each entry `depth` levels down."""
    if depth == 0 or not isinstance(content, dict):
        return json.dumps(content)
    entries = [f"{json.dumps(key)}: {as_json(x, depth - 1)}" for key, x in content.items()]
    return "{\n" + ",\n".join(entries) + "\n}"


def written_by(save, thing):
    """The archive that `save` writes, less TorchScript's table of source files."""
    whole, kept = io.BytesIO(), io.BytesIO()
    save(thing, whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(kept, "w") as dest:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                dest.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    return kept.getvalue()


def exported(function):
    program = torch.export.export(programs.Program(function), (programs.example(),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    return program


def digests(scratch):
    source, numpy = keyed.conversion_source(scratch), FRAMEWORKS["numpy"]
    return {
        "quantization": {case: keyed.quantization(case, numpy) for case in keyed.QUANTIZATIONS},
        "torch optimizers": {case: run() for case, run in keyed.TORCH_OPTIMIZERS.items()},
        "jax optimizers": {case: run() for case, run in keyed.JAX_OPTIMIZERS.items()},
        "convert": {target: keyed.conversion(target, source) for target in keyed.TARGETS},
    }


def records(scratch):
    tables = {
        "surface.json": {"python": surface.python_names(), "commands": surface.commands()},
        "bytes.json": digests(scratch),
        "reports.json": {name: samples.reports(FRAMEWORKS[name]) for name in ("torch", "jax")},
        "inspections.json": samples.inspections(scratch),
        "programs.json": {
            "torch": [int(part) for part in torch.__version__.split(".")[:2]],
            "results": {name: programs.result_of(f) for name, f in programs.EXPORTED.items()},
        },
    }
    found = {name: f"{as_json(table)}\n".encode() for name, table in tables.items()}
    found["schemas.txt"] = "".join(f"{schema}\n" for schema in surface.schemas()).encode()
    found["kept_model.pt"] = written_by(torch.save, programs.kept_model())
    found["scripted.pt"] = written_by(torch.jit.save, torch.jit.script(programs.scripted))
    for name, function in programs.EXPORTED.items():
        found[f"{name}.pt2"] = written_by(torch.export.save, exported(function))
    return found


def main(release):
    folder = STORED / release
    if folder.exists():
        sys.exit(f"{folder} exists, and a release's records are never written again")
    print(f"Recording {Path(lowbit.__file__).parent}")
    with tempfile.TemporaryDirectory() as scratch:
        found = records(Path(scratch))
    folder.mkdir(parents=True)
    for name, data in found.items():
        (folder / name).write_bytes(data)


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
