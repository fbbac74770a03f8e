import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import deepkoop as dk
from deepkoop.exceptions import DataError, DataWarning, DeepKoopError
from deepkoop.io import containers

RANDOM = np.random.default_rng(0)
STATES, CONTROLS = RANDOM.normal(size=(2, 3, 12, 2))
VIDEOS = RANDOM.integers(0, 256, (3, 12, 4, 5), dtype=np.uint8)
TIMES = 0.5 * np.arange(12)
SUFFIXES = [".npz", ".mat", ".h5", ".pt"]


@pytest.mark.parametrize("options", [{"controls": "Force"}, {"controls": 4, "states": [2, 3]}])
def test_control_column_is_not_a_state(frame, trajectories, assert_trajectories, options):
    data = dk.read(frame.assign(**{"force (N)": 2 * frame.angle}), **options)
    assert_trajectories(data, trajectories)
    assert_array_equal(np.concatenate(data.controls)[:, 0], 2 * frame.angle)


def test_integer_parameter_and_ramp_stay_controls(frame):
    frame = frame.drop(columns="run")
    frame.insert(0, "gain", (frame.time == 0).cumsum())
    data = dk.read(frame.assign(ramp=np.arange(len(frame))), controls=["gain", "ramp"])
    assert (data.names, data.control_names) == (("angle", "speed"), ("gain", "ramp"))
    assert [controls[-1].tolist() for controls in data.controls] == [[1, 11], [2, 20], [3, 35]]


@pytest.mark.parametrize("options", [{"stride": 2}, {"resample": 1.0}])
def test_longer_step_averages_controls(options):
    table = pd.DataFrame({"time": TIMES, "x": np.sin(TIMES), "u": CONTROLS[0, :, 0], "c": 0.1})
    (controls,) = dk.read(table, controls=["u", "c"], **options).controls
    assert_allclose(controls[:-1, 0], CONTROLS[0, :10, 0].reshape(5, 2).mean(axis=1))
    assert controls[-1, 0] == CONTROLS[0, 10, 0]
    assert (controls[:, 1] == 0.1).all()


def test_missing_control_splits_trajectory():
    table = pd.DataFrame({"time": TIMES, "x": np.sin(TIMES), "u": np.where(TIMES == 2, np.nan, 1)})
    with pytest.warns(DataWarning, match="where u is missing"):
        assert dk.read(table, controls="u").lengths.tolist() == [4, 7]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("states", "controls", "expected"),
    [
        (STATES, CONTROLS, CONTROLS),
        (STATES, CONTROLS[..., 0], CONTROLS[..., :1]),
        (STATES, CONTROLS[:, 0, 0], CONTROLS[:, :1, :1].repeat(12, axis=1)),
        (STATES, np.array(0.5), np.full((3, 12, 1), 0.5)),
        (STATES[0], CONTROLS[0].T, CONTROLS[:1]),
        (STATES[0, :, 0], CONTROLS[0, :, 0], CONTROLS[:1, :, :1]),
    ],
    ids=["signals", "signal", "constants", "scalar", "transposed", "vectors"],
)
def test_control_variable_is_aligned(save_variables, tmp_path, suffix, states, controls, expected):
    save_variables(path := tmp_path / f"data{suffix}", {"y": states, "u": controls})
    for variable in (None, "y"):
        data = dk.read(path, dt=0.5, controls="u", variable=variable)
        assert_array_equal(np.ravel(data.runs), states.ravel())
        assert_array_equal(data.controls, expected)


def test_each_group_has_its_own_controls(save_variables, tmp_path):
    groups = {f"run{k}/{n}": x[k] for k in range(3) for n, x in (("y", STATES), ("u", CONTROLS))}
    save_variables(tmp_path / "data.h5", groups)
    data = dk.read(tmp_path / "data.h5", dt=1, variable="run*/y", controls="u")
    assert data.control_names == ("u[0]", "u[1]")
    assert_array_equal([data.runs, data.controls], [STATES, CONTROLS])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_video_keeps_shape_with_times_and_controls(save_variables, tmp_path, suffix):
    variables = {"video": VIDEOS.transpose(2, 3, 1, 0), "time": TIMES, "u": CONTROLS}
    save_variables(path := tmp_path / f"data{suffix}", variables)
    data = dk.read(path, axes="height,width,time,run", controls="u", window=(1, 4))
    assert (data.dt, data.observation_shape, data.runs[0].dtype) == (0.5, (4, 5), np.uint8)
    assert_array_equal(data.runs, VIDEOS[:, 2:9].reshape(3, 7, 20))
    assert_array_equal(data.controls, CONTROLS[:, 2:9])


@pytest.mark.parametrize("suffix", [".npy", ".h5"])
def test_large_videos_stay_memory_mapped(save_variables, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(containers, "MIN_MAPPED_BYTES", 0)
    for index, video in enumerate(VIDEOS):
        path = tmp_path / f"{index}{suffix}"
        np.save(path, video) if suffix == ".npy" else save_variables(path, {"frames": video})
    data = dk.read(tmp_path, dt=1, observation_shape=(4, 5), stride=2, window=(2, None))
    assert_array_equal(data.runs, VIDEOS[:, 2::2].reshape(3, 5, 20))
    assert data.origins[2] == f"2{suffix}"
    assert not any(run.flags.writeable for run in data.runs)


def test_four_axes_and_flat_tables_are_shaped(tmp_path):
    np.save(tmp_path / "videos.npy", VIDEOS)
    np.savetxt(tmp_path / "video.csv", VIDEOS[0].reshape(12, 20), delimiter=",")
    videos = dk.read(tmp_path / "videos.npy", dt=1)
    video = dk.read(tmp_path / "video.csv", dt=1, observation_shape=(4, 5))
    assert (len(videos), videos.observation_shape, video.observation_shape) == (3, (4, 5), (4, 5))
    assert_array_equal(video.runs[0], videos.runs[0])


def test_labeled_fields_become_channels():
    dims, floats = ("member", "time", "y", "x"), VIDEOS.astype(float)
    variables = {"a": (dims, floats), "b": (dims, -floats), "mu": ("member", [0.1, 0.2, 0.3])}
    dataset = xr.Dataset(variables, {"time": TIMES})
    data = dk.read(dataset, axes="run,time,height,width", controls="mu")
    assert_array_equal(np.reshape(data.runs, (3, 12, 4, 5, 2)), np.stack([floats, -floats], -1))
    assert (data.observation_shape, data.controls[1].ravel().tolist()) == ((4, 5, 2), [0.2] * 12)


@pytest.mark.parametrize(
    ("variables", "options", "cause"),
    [
        ({"y": STATES, "u": CONTROLS[:, 1:]}, {"controls": "u"}, "one row for each"),
        ({"y": STATES}, {"controls": "u"}, "Pass controls="),
        ({"y": STATES}, {"controls": 0, "states": [0, 1]}, "both states= and controls="),
        ({"y": VIDEOS}, {"states": [0]}, "shaped observations"),
        ({"y": VIDEOS, "time": TIMES}, {"resample": 1.0}, "shaped observations"),
        ({"y": VIDEOS}, {"observation_shape": (5, 4)}, "observation_shape"),
    ],
)
def test_invalid_controls_or_shape_raise(tmp_path, variables, options, cause):
    np.savez(tmp_path / "data.npz", **variables)
    with pytest.raises(DeepKoopError, match=cause):
        dk.read(tmp_path / "data.npz", dt=0.5, **options)


def test_videos_of_different_shapes_raise(tmp_path):
    np.save(tmp_path / "a.npy", VIDEOS)
    np.save(tmp_path / "b.npy", VIDEOS.swapaxes(2, 3))
    with pytest.raises(DataError, match=r"shape \(5, 4\)"):
        dk.read(tmp_path, dt=1)
