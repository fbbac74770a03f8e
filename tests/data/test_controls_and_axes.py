import tracemalloc

import numpy as np
import pytest

import deepkoop as dk
from deepkoop.data.splitting import split_trajectories
from deepkoop.data.storage import is_memory_mapped
from deepkoop.exceptions import ArgumentError, DataError, DataWarning

RUNS = np.arange(120.0).reshape(3, 20, 2)
SIGNALS = -RUNS[..., :1]
VIDEOS = np.arange(2 * 12 * 4 * 5).reshape(2, 12, 4, 5)


@pytest.mark.parametrize(
    ("runs", "controls", "expected"),
    [
        (RUNS, SIGNALS, SIGNALS),
        (RUNS, SIGNALS[..., 0], SIGNALS),
        (RUNS, list(SIGNALS), SIGNALS),
        (RUNS, 0.5, np.full((3, 20, 1), 0.5)),
        (RUNS, [1, 2, 3], np.arange(1, 4)[:, None, None] * np.ones((20, 1))),
        (RUNS, RUNS[:, 0], RUNS[:, :1].repeat(20, axis=1)),
        (RUNS, RUNS[:, :1], RUNS[:, :1].repeat(20, axis=1)),
        (RUNS[0], SIGNALS[0], SIGNALS[:1]),
        (RUNS[0], SIGNALS[0, :, 0].tolist(), SIGNALS[:1]),
        (RUNS[0], [0, 1], RUNS[:1, :1].repeat(20, axis=1)),
    ],
)
def test_controls_have_one_row_per_sample(runs, controls, expected):
    np.testing.assert_array_equal(dk.Trajectories(runs, 1, controls=controls).controls, expected)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"controls": SIGNALS[:, 1:]}, "one row for each of its 20 samples"),
        ({"controls": SIGNALS[:, 1:, 0]}, "one row for each of its 20 samples"),
        ({"controls": SIGNALS[0]}, "each of the 3 trajectories"),
        ({"controls": [0, np.nan, 0]}, "trajectory 1 must be finite"),
        ({"controls": [[0], [0, 1], [0]]}, "same controls"),
        ({"controls": SIGNALS, "control_names": ["a", "b"]}, "1 different names"),
        ({"controls": SIGNALS, "control_names": "x1"}, "must differ"),
        ({"control_names": ["u"]}, "needs `controls`"),
    ],
)
def test_invalid_controls_raise(keywords, cause):
    with pytest.raises(DataError, match=cause):
        dk.Trajectories(RUNS, 1, **keywords)


def test_control_names_resolve_ambiguous_vector():
    pairs, vectors = RUNS[:, :2], RUNS[:, 0]
    with pytest.raises(DataError, match="one signal or 2 constants"):
        dk.Trajectories(pairs, 1, controls=vectors)
    signal = dk.Trajectories(pairs, 1, controls=vectors, control_names=["a"])
    constants = dk.Trajectories(pairs, 1, controls=vectors, control_names=["a", "b"])
    assert signal.controls[0].tolist() == [[0], [1]]
    assert constants.controls[0].tolist() == [[0, 1], [0, 1]]


def test_derived_data_keep_controls_aligned():
    data = dk.Trajectories(RUNS, 1, controls=SIGNALS, control_names=["force"], periods={1: 7})
    derived = [data.select([2, 0]), data.replace_runs(RUNS), data.encode_angles()]
    derived += [*split_trajectories(data, seed=0), *split_trajectories(data.select([1]), seed=0)]
    for part in derived:
        assert part.control_names == ("force",)
        for run, controls in zip(part.runs, part.controls, strict=True):
            np.testing.assert_array_equal(controls, -run[:, :1])
    with pytest.raises(DataError, match="one row for each"):
        data.replace_runs(RUNS[:, :5])
    assert data.replace_controls(None).select([0]).controls[0].shape == (20, 0)


def test_autonomous_function_rejects_controls():
    with pytest.raises(DataError, match="has the controls u1"):
        dk.Atlas(dk.Trajectories(RUNS, 1, controls=SIGNALS))


@pytest.mark.parametrize(
    ("runs", "keywords", "run_count"),
    [
        (VIDEOS, {}, 2),
        (list(VIDEOS), {}, 2),
        (VIDEOS.reshape(2, 12, 20), {"observation_shape": (4, 5)}, 2),
        (VIDEOS.transpose(2, 3, 1, 0), {"axes": "height,width,time,run"}, 2),
        (VIDEOS[0], {"observation_shape": (4, 5)}, 1),
        (VIDEOS[0], {"axes": "time,height,width"}, 1),
        (list(VIDEOS[0]), {"observation_shape": (4, 5)}, 1),
        (list(VIDEOS[0]), {"axes": "time,height,width"}, 1),
    ],
)
def test_shaped_observations_are_flattened(runs, keywords, run_count):
    data = dk.Trajectories(runs, 1, **keywords)
    np.testing.assert_array_equal(data.runs, VIDEOS[:run_count].reshape(-1, 12, 20))
    for part in (data, data.replace_runs(data.runs), *split_trajectories(data, seed=0)):
        assert part.observation_shape == (4, 5)
    assert f"runs={run_count}, samples={12 * run_count}, observations=4 x 5" in repr(data)


def test_three_axes_are_trajectories_unless_declared():
    assert dk.Trajectories(VIDEOS[0], 1).observation_shape == (5,)
    for shape in ((9, 32, 32), (9, 32, 32, 3)):
        with pytest.warns(DataWarning, match="If they are one video"):
            dk.Trajectories(np.zeros(shape, np.uint8), 1)


def test_invalid_observation_shape_raises():
    with pytest.raises(DataError, match=r"\(time, 5, 4\)"):
        dk.Trajectories(VIDEOS, 1, observation_shape=(5, 4))
    with pytest.raises(ArgumentError, match="observation_shape"):
        dk.Trajectories(VIDEOS, 1, observation_shape=(4, 0))
    with pytest.raises(ArgumentError, match="periods"):
        dk.Trajectories(VIDEOS, 1, periods={0: 360})


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_memory_mapped_video_is_not_copied(tmp_path, dtype):
    video = np.lib.format.open_memmap(tmp_path / "video.npy", "w+", dtype, (1, 400, 128, 128, 3))
    tracemalloc.start()
    data = dk.Trajectories(video, 1)
    parts = split_trajectories(data, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6
    assert data.angles == ()
    assert all(np.shares_memory(part.runs[0], video) for part in parts)


def test_angles_of_memory_mapped_data_are_encoded_on_disk(tmp_path):
    headings = np.arange(0.0, 7e5, 1).reshape(2, -1, 1) % 360
    np.save(tmp_path / "headings.npy", headings)
    phases = np.deg2rad(headings)
    for mode in (None, "r"):
        data = dk.Trajectories(np.load(tmp_path / "headings.npy", mode), 1).encode_angles()
        assert is_memory_mapped(data.runs[1]) == bool(mode)
        assert np.abs(data.runs - np.dstack([np.cos(phases), np.sin(phases)])).max() < 1e-12
