import numpy as np
import pytest
import torch

from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import DataError, DeepKoopError

HALVING = [[8, 4, 2, 1], [100, 50, 25, 12.5]]


def collect_pairs(data, size=5):
    segments = [segment for block in data.iterate_blocks(size, overlap=1) for segment in block]
    return (np.concatenate([segment[part] for segment in segments]) for part in np.s_[:-1, 1:])


@pytest.mark.parametrize(
    "runs",
    [HALVING, np.array(HALVING)[..., None], torch.tensor(HALVING)[..., None]],
    ids=["list", "array", "tensor"],
)
def test_blocks_do_not_span_trajectories(runs):
    before, after = collect_pairs(Trajectories(runs, dt=1))
    assert (after / before).ravel().tolist() == [0.5] * 6


@pytest.mark.parametrize("size", [1, 4, 1000])
def test_ragged_blocks_give_each_pair_once(size):
    data = Trajectories([0.5 ** np.arange(length) for length in (3, 7, 20)], dt=1)
    before, after = collect_pairs(data, size)
    assert (after / before).ravel().tolist() == [0.5] * 27
    assert repr(data) == "Trajectories(runs=3, samples=30, states=1, dt=1)"


def test_missing_dt_raises():
    with pytest.raises(DataError, match="dt="):
        Trajectories(HALVING)


@pytest.mark.parametrize("dt", [0, -0.1, np.nan, np.inf, "0.1", True])
def test_invalid_dt_raises(dt):
    with pytest.raises(DeepKoopError, match="`dt` must be a finite positive number"):
        Trajectories(HALVING, dt=dt)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_value_is_located(value):
    runs = np.ones((3, 5, 2))
    runs[2, 3, 1] = value
    with pytest.raises(DataError, match=r"Trajectory 2 .* sample 3, state 1"):
        Trajectories(runs, dt=1)


@pytest.mark.parametrize(
    ("runs", "cause"),
    [
        (np.broadcast_to(0, (1, 2, 1025, 1024)), "at most 1,048,576 values"),
        (np.ones((0, 2)), "at least one sample"),
        (np.ones((0, 3, 2)), "at least one trajectory"),
        (3.0, r"shape \(\)"),
        ([np.ones((5, 2)), np.ones((5, 3))], "same states"),
        ([[[1, 2], [3]]], "equal length"),
        ([[1, 2], [3, 4], [5, 6]], "one trajectory or many"),
        (np.ones(5) * 1j, "imaginary"),
        (np.array(["a", "b"]), "real numbers"),
    ],
)
def test_invalid_shape_or_dtype_raises(runs, cause):
    with pytest.raises(DataError, match=cause):
        Trajectories(runs, dt=1)


@pytest.mark.parametrize("names", [["a"], ["a", "a"], ["a", "b", "c"]])
def test_invalid_names_raise(names):
    with pytest.raises(DataError, match="2 different names"):
        Trajectories(np.ones((5, 2)), dt=1, names=names)
