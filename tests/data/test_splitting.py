import numpy as np
import torch

from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.data.support import DataSupport
from deepkoop.data.trajectories import Trajectories


def split_samples(runs):
    return TrajectoryKFold(SampleBuffer.from_trajectories(Trajectories(runs, dt=1)), seed=0)


def test_kfold_keeps_trajectories_whole_and_folds_balanced():
    folds = split_samples(np.random.default_rng(0).normal(size=(20, 7, 2))).sample_folds
    assert (folds.reshape(20, 7) == folds[::7, None]).all()
    assert folds[::7].bincount().tolist() == [4] * 5


def test_kfold_validates_on_end_of_single_trajectory():
    assert split_samples(np.arange(101.0)).sample_folds.tolist() == [-1] * 75 + [0] * 26


def test_data_support_applies_radius_and_margin():
    points = torch.tensor([[-1.0], [1.0]], dtype=torch.float64)
    queries = torch.tensor([[0.0], [0.7], [1.1], [1.3], [torch.nan]], dtype=torch.float64)
    assert DataSupport(points, 0.5).contains_points(queries).tolist() == [0, 1, 1, 1, 0]
    assert DataSupport(points, 0.5, 0.1).contains_points(queries).tolist() == [0, 1, 1, 0, 0]
