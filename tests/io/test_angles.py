"""Angles in ``read`` and on the command line."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import deepkoop as dk

TIMES = np.arange(200) / 10
TABLE = pd.DataFrame({"time": TIMES, "Heading (deg)": 70 * TIMES % 360, "phase": TIMES * 5 % 24})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"Heading (deg)": 360}),
        ({"stride": 20}, {"Heading (deg)": 360}),
        ({"periods": False}, {}),
        ({"periods": {"heading": "degrees", 1: 24}}, {"Heading (deg)": 360, "phase": 24}),
    ],
)
def test_read_recognizes_or_declares_angles(options, expected):
    assert dk.read(TABLE, states=[1, 2], **options).periods == expected


def test_read_rejects_unknown_period_name():
    with pytest.raises(dk.ArgumentError, match="`periods`"):
        dk.read(TABLE, states=[1, 2], periods={"yaw": 360})


def test_resample_interpolates_across_cut():
    times = np.cumsum(np.random.default_rng(0).uniform(0.05, 0.15, 200))
    data = dk.read(pd.DataFrame({"time": times, "a": 70 * times % 360}), resample=0.1)
    expected = 70 * (times[0] + 0.1 * np.arange(data.sample_count)) % 360
    assert data.periods == {"a": 360}
    assert_allclose(data.runs[0][:, 0], expected, atol=1e-8)


def test_command_declares_periods_of_file_and_simulated_target(launch, tmp_path):
    TABLE[["time", "phase"]].to_csv(tmp_path / "clock.csv", index=False)
    data = "data=file", f"data.path={tmp_path / 'clock.csv'}", "data.periods={phase:24}"
    target = "target=equations", "target.system.equations={a:1}", "target.periods={a:radians}"
    sampling = "target.box=[[0,1]]", "target.dt=0.1", "target.steps=100", "target.runs=3"
    comparison = dk.load(launch("task=compare", *data, *target, *sampling) / "model.ckpt")
    frequency = 5 * math.tau / 24
    assert comparison.distance == pytest.approx((frequency - 1) / (frequency + 1))
