"""Every example in the README and the docs runs."""

from pathlib import Path

import pytest

from tests import hub, processes
from tests.docs.run_page import BLOCK, run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These run a large model many times. The quick suite leaves out their blocks that download it.
SLOW = {"overflow-drift.md", "overflow-flan-t5.md"}


def has_blocks(page, offline=False):
    return any(not (offline and block["online"]) for block in BLOCK.finditer(page.read_text()))


def case(page):
    nothing_quick = page.name in SLOW and not has_blocks(page, offline=True)
    return pytest.param(page, id=page.name, marks=[pytest.mark.whole] * nothing_quick)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if has_blocks(page)])
def test_page(page, tmp_path, monkeypatch, pytestconfig):
    whole = pytestconfig.getoption("--whole")
    online = any(block["online"] for block in BLOCK.finditer(page.read_text()))
    online = online and (whole or page.name not in SLOW)
    monkeypatch.chdir(tmp_path)
    call = run, page, online and hub.is_reachable()
    assert processes.run(call, fresh=whole or page.name == "README.md")
    if online and not hub.is_reachable():
        pytest.skip("ran all but the examples that download a model: there is no network")


@pytest.mark.parametrize("block", ["python\n1 / 0", "pycon\n>>> 1 + 1\n3", "sh\nlowbit formats no"])
def test_a_wrong_example_fails(block, tmp_path):
    (tmp_path / "page.md").write_text(f"Text\n\n```{block}\n```\n")
    assert not processes.run((run, tmp_path / "page.md", False))
