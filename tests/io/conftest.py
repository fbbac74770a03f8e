import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch

from deepkoop.io.reading import read


@pytest.fixture
def trajectories():
    """Three trajectories of a damped oscillator, of unequal length, sampled every 0.25."""
    times = [0.25 * np.arange(length) for length in (12, 9, 15)]
    signals = [amplitude * np.exp((-0.1 + 2j) * t + 0.3j) for amplitude, t in enumerate(times, 1)]
    return [np.column_stack([signal.real, signal.imag]) for signal in signals]


@pytest.fixture
def frame(trajectories):
    tables = [
        pd.DataFrame(
            {
                "run": index,
                "time": 0.25 * np.arange(len(trajectory)),
                "angle": trajectory[:, 0],
                "speed": trajectory[:, 1],
            }
        )
        for index, trajectory in enumerate(trajectories)
    ]
    return pd.concat(tables, ignore_index=True)


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, **options):
        (tmp_path / "runs.csv").write_bytes(text.encode())
        return read(tmp_path / "runs.csv", **options)

    return write_and_read


@pytest.fixture
def assert_trajectories():
    def assert_equal(data, expected, dt=0.25, tolerance=0):
        assert data.dt == dt
        assert data.lengths.tolist() == [len(trajectory) for trajectory in expected]
        np.testing.assert_allclose(
            np.concatenate(data.runs),
            np.concatenate(expected).reshape(data.sample_count, -1),
            rtol=tolerance,
        )

    return assert_equal


@pytest.fixture(scope="session")
def save_variables():
    def save_container(path, variables):
        if path.suffix == ".npz":
            np.savez(path, **variables)
        elif path.suffix == ".mat":
            scipy.io.savemat(path, variables)
        elif path.suffix == ".pt":
            torch.save({name: torch.tensor(value) for name, value in variables.items()}, path)
        else:
            with h5py.File(path, "w") as file:
                file.update(variables)
        return path

    return save_container
