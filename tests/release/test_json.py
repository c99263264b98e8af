"""Today's JSON has each release's fields and values."""

import pytest

from tests.frameworks import FRAMEWORKS
from tests.release import each_release, recorded, samples


@each_release
@pytest.mark.parametrize("name", ["torch", "jax"])
def test_reports(release, name):
    released = recorded(release, "reports.json")[name]
    assert samples.losses(released, samples.reports(FRAMEWORKS[name])) == []


@each_release
def test_inspections(release, tmp_path):
    assert (
        samples.losses(recorded(release, "inspections.json"), samples.inspections(tmp_path)) == []
    )


@pytest.mark.parametrize(
    ("today", "losses"),
    [
        ({"events": [{"count": 1, "new": 2}], "new": 3}, []),
        ({"events": [{}]}, ["/events/0/count is gone"]),
        ({"events": [{"count": 2}]}, ["/events/0/count was 1, and is 2"]),
        ({"events": [{"count": True}]}, ["/events/0/count was 1, and is True"]),
        ({"events": []}, ["/events was [{'count': 1}], and is []"]),
    ],
)
def test_only_new_fields_pass(today, losses):
    assert samples.losses({"events": [{"count": 1}]}, today) == losses
