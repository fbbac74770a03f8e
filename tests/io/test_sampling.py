"""Trajectory boundaries and the time step, from timestamps."""

import numpy as np
import pandas as pd
import pytest

from deepkoop.exceptions import DataError, DataWarning
from deepkoop.io.reading import read

HALVING_TRAJECTORIES = [[8, 4, 2, 1], [100, 50, 25, 12.5]]
INDICES = np.arange(400)


def build_decay(times, **columns):
    return pd.DataFrame({"time": times, "x": np.exp(-np.asarray(times)), **columns})


def estimate_eigenvalue(data):
    states, next_states = (
        np.concatenate([trajectory[part, 0] for trajectory in data.runs]) for part in np.s_[:-1, 1:]
    )
    return np.log(states @ next_states / (states @ states)) / data.dt


def draw_noise(amplitude, count=400):
    return np.random.default_rng(0).uniform(-amplitude, amplitude, count)


@pytest.mark.parametrize(
    "columns",
    [
        {"run": [0, 0, 0, 0, 1, 1, 1, 1]},
        {"run": list("aaaabbbb"), "time": range(8)},
        {"time": [0, 1, 2, 3, 0, 1, 2, 3]},
        {"time": [2, 3, 4, 5, 0, 1, 2, 3]},
        {"time": [0, 1, 2, 3, 0.5, 1.5, 2.5, 3.5]},
        {"run": 7, "time": [0, 1, 2, 3, 0, 1, 2, 3]},
        {"trial": 1, "experiment": [1, 1, 1, 1, 2, 2, 2, 2]},
    ],
)
def test_trajectory_boundaries_are_preserved(columns, read_text, assert_trajectories):
    table = pd.DataFrame({**columns, "x": np.ravel(HALVING_TRAJECTORIES)}).to_csv(index=False)
    assert_trajectories(read_text(table, dt=1), HALVING_TRAJECTORIES, dt=1)


def test_snapshot_pairs_are_trajectories_of_two_samples():
    data = read(build_decay([0, 0.1] * 50))
    assert (data.lengths.tolist(), data.dt) == ([2] * 50, 0.1)


def test_index_restart_begins_trajectory(read_text, assert_trajectories):
    frame = pd.concat([pd.DataFrame({"x": trajectory}) for trajectory in HALVING_TRAJECTORIES])
    assert_trajectories(read(frame, dt=1), HALVING_TRAJECTORIES, dt=1)
    assert_trajectories(read_text(frame.to_csv(), dt=1), HALVING_TRAJECTORIES, dt=1)


def test_counter_reveals_dropped_rows(assert_trajectories):
    frame = pd.DataFrame({"x": [8, 4, 2, np.nan, 0.5, 0.25]}).dropna()
    with pytest.warns(DataWarning, match="gaps"):
        assert_trajectories(read(frame, dt=0.25), [[8, 4, 2], [0.5, 0.25]])


def test_dt_is_required_without_timestamps(read_text):
    with pytest.raises(DataError, match="pass dt="):
        read_text("x\n8\n4\n2\n1\n")


@pytest.mark.parametrize("origin", [0, 60, -3.7, 1.7e9])
def test_time_origin_does_not_change_result(origin, assert_trajectories):
    frame = build_decay(0.1 * INDICES)
    assert_trajectories(read(frame.assign(time=frame.time + origin)), [frame.x], dt=0.1)


def test_gaps_split_trajectory_and_preserve_eigenvalue():
    with pytest.warns(DataWarning, match="gaps.* 0.2, 0.6"):
        data = read(build_decay([0, 0.1, 0.2, 0.5, 0.6, 1]))
    assert data.lengths.tolist() == [3, 2, 1]
    assert estimate_eigenvalue(data) == pytest.approx(-1)


@pytest.mark.parametrize("cell", ["", "NaN", "NA", "#DIV/0!", "-", "inf"])
def test_missing_value_splits_trajectory(cell, read_text, assert_trajectories):
    with pytest.warns(DataWarning, match="1 of 5 samples, where x is missing"):
        data = read_text(f"t;x;y\n0;8,5;1\n1;4;1\n2;{cell};1\n3;1;1\n4;0,5;1\n")
    assert_trajectories(data, [[[8.5, 1], [4, 1]], [[1, 1], [0.5, 1]]], dt=1)


def test_missing_timestamp_splits_trajectory(read_text, assert_trajectories):
    with pytest.warns(DataWarning, match="no time: 1, from row 4|gaps"):
        assert_trajectories(read_text("t,x\n0,8\n1,4\n,2\n3,1\n4,.5\n"), [[8, 4], [1, 0.5]], dt=1)


@pytest.mark.parametrize("table", ["x\n8\n4\nnan\n1\n.5\n", "run,x\n1,8\n1,4\n1,\n1,1\n1,.5\n"])
def test_missing_value_splits_trajectory_without_timestamps(table, read_text, assert_trajectories):
    with pytest.warns(DataWarning, match="missing"):
        assert_trajectories(read_text(table, dt=1), [[8, 4], [1, 0.5]], dt=1)


def test_blank_line_warns_without_timestamps(read_text, assert_trajectories):
    with pytest.warns(DataWarning, match="empty line 4"):
        assert_trajectories(read_text("x\n8\n4\n\n2\n1\n", dt=1), HALVING_TRAJECTORIES[:1], dt=1)


def test_missing_values_leaving_no_pair_raise(read_text):
    with pytest.raises(DataError, match=r"NaN\) in y"):
        read_text("t,x,y\n0,8,1\n1,4,\n2,2,1\n")


@pytest.mark.parametrize(
    "times",
    [
        np.round(INDICES / 30, 2),
        np.round(INDICES / 30, 4),
        (100 + INDICES / 30).astype(np.float32),
        (INDICES + draw_noise(0.05)) / 30,
    ],
    ids=["coarse", "rounded", "single precision", "jittered"],
)
def test_rounded_or_jittered_timestamps_are_accepted(times):
    data = read(build_decay(times))
    assert data.lengths.tolist() == [400]
    assert data.dt == pytest.approx(1 / 30, rel=2e-4)


def test_jittered_restarting_trajectories_are_not_merged():
    data = read(build_decay((np.tile(np.arange(100), 4) + draw_noise(0.02)) / 10))
    assert (data.lengths.tolist(), data.dt) == ([100] * 4, 0.1)


UNEVEN_TIMES = {
    "irregular": np.cumsum(0.01 + draw_noise(0.004)),
    "random": np.cumsum(np.random.default_rng(0).exponential(0.01, 400)),
    "adaptive": np.geomspace(0.01, 5, 400),
    "two rates": np.r_[0.01 * INDICES[:250], 2.5 + 0.02 * INDICES[:150]],
    "two near rates": np.r_[0.01 * INDICES[:200], 2 + 0.0108 * INDICES[:200]],
}


@pytest.mark.filterwarnings("ignore:Split the trajectories at gaps")
@pytest.mark.parametrize("kind", UNEVEN_TIMES)
def test_uneven_timestamps_require_resample(kind):
    with pytest.raises(DataError, match=r"uneven.*resample="):
        read(build_decay(UNEVEN_TIMES[kind]))
    assert estimate_eigenvalue(
        read(build_decay(UNEVEN_TIMES[kind]), resample=0.02)
    ) == pytest.approx(-1, rel=1e-3)


@pytest.mark.parametrize("other_step", [0.11, 0.2, 1.0])
def test_trajectories_with_different_steps_raise(other_step):
    frame = pd.concat(
        [build_decay(0.1 * INDICES[:100], run=0), build_decay(other_step * INDICES[:20], run=1)]
    )
    with pytest.raises(DataError, match="uneven"):
        read(frame)


def test_coarse_timestamps_require_override():
    frame = build_decay(np.tile(np.round(INDICES / 80, 2), 2))
    with pytest.raises(DataError, match="time=False and dt="):
        read(frame)
    data = read(frame, time=False, dt=1 / 80)
    assert (data.lengths.tolist(), data.names) == ([400, 400], ("x",))


def test_resample_bridges_missing_value_but_not_long_gap():
    frame = build_decay(np.r_[0.1 * INDICES[:20], 5 + 0.1 * INDICES[:20]])
    frame.loc[7, "x"] = np.nan
    with pytest.warns(DataWarning, match="incomplete rows.* time 0.7|gaps.* time 1.9"):
        data = read(frame, resample=True)
    assert data.lengths.tolist() == [20, 20]
    assert data.runs[0][7, 0] == pytest.approx(np.exp(-0.7), rel=1e-4)


def test_dt_conflicting_with_timestamps_raises():
    with pytest.raises(DataError, match=r"`dt` is 0\.2.* steps by 0\.1"):
        read(build_decay(0.1 * INDICES), dt=0.2)


def test_shuffled_single_trajectory_is_sorted(assert_trajectories):
    frame = build_decay(0.25 * INDICES)
    with pytest.warns(DataWarning, match="out of order"):
        assert_trajectories(read(frame.sample(frac=1, random_state=0)), [frame.x])


@pytest.mark.parametrize("order", ["time", "angle"])
def test_interleaved_trajectories_without_labels_raise(order, frame):
    with pytest.raises(DataError, match=r"more than once.*run="):
        read(frame.sort_values(order).drop(columns="run"))


@pytest.mark.parametrize("has_time", [True, False])
def test_window_and_stride_apply_per_trajectory(has_time, frame, trajectories, assert_trajectories):
    source = frame if has_time else frame.drop(columns="time")
    data = read(source, dt=0.25, window=(0.5, 2), stride=2)
    assert_trajectories(data, [trajectory[2:9:2] for trajectory in trajectories], dt=0.5)
    assert_trajectories(
        read(source, dt=0.25, window=(2.5, None)), [trajectories[0][10:], trajectories[2][10:]]
    )


@pytest.mark.parametrize("options", [{}, {"resample": 0.25}, {"window": (0.25, None)}])
def test_split_trajectory_keeps_label(frame, options):
    frame["run"] = frame["run"].map({0: "c10", 1: "c9", 2: "b"})
    with pytest.warns(DataWarning, match="gaps"):
        data = read(frame.drop([24, 25, 26, 27]).sample(frac=1, random_state=0), **options)
    assert data.origins == ("b", "b", "c9", "c10")
    assert data.select([3, 1]).origins == ("c10", "b")


def test_origins_hold_file_name_and_label(frame, tmp_path):
    frame[frame["run"] < 2].to_csv(tmp_path / "monday.csv", index=False)
    frame[frame["run"] == 2].to_csv(tmp_path / "tuesday.csv", index=False)
    assert read(tmp_path).origins == ("monday.csv, 0", "monday.csv, 1", "tuesday.csv, 2")


@pytest.mark.parametrize("trajectory_count", [1, 2])
def test_times_with_five_significant_digits_are_accepted(trajectory_count):
    times = [float(f"{index * 0.0077531:.5g}") for index in range(15_000)]
    assert len(set(times)) < len(times)
    data = read(build_decay(times * trajectory_count))
    assert data.lengths.tolist() == [15_000] * trajectory_count
    assert data.dt == pytest.approx(0.0077531, rel=1e-6)


@pytest.mark.filterwarnings("ignore:Split the trajectories at repeated")
def test_missing_sample_among_coarsely_printed_times_raises():
    times = [float(f"{index * 0.0077531:.5g}") for index in range(20_000) if index != 16_000]
    with pytest.raises(DataError, match="time=False and dt="):
        read(build_decay(times))


@pytest.mark.parametrize("sample_count", [50, 400, 100_000])
def test_timestamps_with_four_percent_jitter_are_accepted(sample_count):
    jitter = np.random.default_rng(0).normal(0, 0.04, sample_count)
    data = read(build_decay(0.01 * (np.arange(sample_count) + jitter)))
    assert data.lengths.tolist() == [sample_count]
    assert data.dt == pytest.approx(0.01, rel=1e-3)
