"""The arithmetic of `drift`, on steps whose errors are given."""

import json
import math
import pickle

import numpy as np
import pytest

from lowbit import BF16, FP16, DriftReport
from lowbit.overflow._drifting.analysis import Step, Trace, analyse
from lowbit.overflow._drifting.gaps import SAMPLE, Gap, compare, places
from lowbit.overflow._watching.ledger import Ledger, Site


def step(op, inputs, error, norm=1.0):
    return Step(Site(op, "", "f.py:1", "forward"), inputs, Gap(error * norm, norm))


def report_of(steps):
    trace = Trace(BF16, Ledger(None), steps, [len(steps) - 1], steps[-1].gap)
    return DriftReport(lambda: analyse(trace))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("size", [1, 100, 20_000])
def test_the_error_is_the_relative_l2_error(scale, size):
    wide, noise = np.random.default_rng(0).normal(0, scale, (2, size)).astype(np.float32)
    narrow = wide + noise / 100
    expected = np.linalg.norm(narrow.astype(float) - wide) / np.linalg.norm(wide.astype(float))
    assert compare(wide, narrow, BF16).error == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("wide", "narrow", "error"),
    [
        (-3.4e38, -65504, 0.1),
        (-1e9, -math.inf, 0.1),
        (math.inf, math.inf, 0.1),
        (-1e5, -math.inf, math.inf),
        (1, math.nan, math.inf),
        (-1e9, 0, 1),
    ],
)
def test_masks_do_not_count_and_lost_values_do(wide, narrow, error):
    gap = compare(np.float32([3, 4, wide]), np.float32([3, 4.5, narrow]), FP16)
    assert gap.error == pytest.approx(error)


@pytest.mark.parametrize("size", [SAMPLE + 1, SAMPLE * 64, 2**40])
def test_a_sample_is_bounded_and_in_step_with_no_axis(size):
    chosen = places(size)
    assert len(set(chosen.tolist())) == SAMPLE
    assert 0 <= chosen.min() < chosen.max() < size
    assert len(set((chosen % 64).tolist())) == 64


def test_the_worst_row_its_cause_and_what_feeds_nothing():
    steps = [step("mul", [], 0.002), step("cat", [0], 0.002), step("tan", [1], 9)]
    report = report_of([*steps, step("cos", [1], 0.6), step("mm", [3], 0.61)])
    assert [row.op for row in report.rows] == ["cos", "mm", "mul", "cat"]
    assert (report.worst.before, report.worst.after) == pytest.approx((0.002, 0.6))
    assert report.worst.cause.op == "mul"
    assert json.loads(report.to_json())["worst"]["cause"]["op"] == "mul"
    again = pickle.loads(pickle.dumps(report))
    assert (str(again), again.to_json()) == (str(report), report.to_json())


def test_runs_are_summed_only_where_they_feed_each_other():
    steps = [step("ones", [], 0)]
    for turn in range(1, 501):
        steps += [
            step("mul", [], 0.003, 1e-3),
            step("add", [2 * turn - 2, 2 * turn - 1], turn / 2e3),
        ]
    rows = [(row.op, row.runs, round(row.added, 6)) for row in report_of(steps).rows]
    assert rows == [("add", 500, 0.25), ("mul", 500, 0.003), ("ones", 1, 0)]
