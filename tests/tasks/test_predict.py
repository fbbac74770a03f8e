import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import deepkoop as dk
from deepkoop.systems import Conjugate, Linear, Simulation


@pytest.fixture
def predict(launch, tmp_path):
    def run_predict(result, starts, *overrides):
        dk.save(result, tmp_path / "result.ckpt")
        pd.DataFrame(starts).to_csv(tmp_path / "starts.csv", index=False)
        files = [f"checkpoint={tmp_path / 'result.ckpt'}", f"data.path={tmp_path / 'starts.csv'}"]
        (output,) = launch("task=predict", "data=file", *files, *overrides).glob("*.csv")
        return output

    return run_predict


def test_predict_writes_forecasts_as_trajectories(predict):
    steps = np.arange(30)[:, None]
    model = dk.fit(dk.Trajectories([0.5, 0.9] ** steps, dt=0.1, names=["a", "b"]))
    output = dk.read(predict(model, {"b": [1, 0.5], "a": [0.8, 1]}, "task.steps=29"))
    assert (output.names, output.dt) == (("a", "b"), pytest.approx(0.1))
    assert_allclose(output.runs[1], [1, 0.5] * np.array([0.5, 0.9]) ** steps, atol=1e-9)


def test_predict_with_delays_continues_each_trajectory(predict):
    wave = np.cos(0.2 * np.arange(100))
    model = dk.fit(dk.Trajectories(wave, dt=1, names=["x"]))
    output = predict(model, {"time": np.arange(10), "x": wave[:10]}, "task.steps=20")
    assert_allclose(pd.read_csv(output)["x"], wave[9:30], atol=1e-9)


def test_predict_writes_basin_labels(predict):
    data = Simulation(dk.System({"x": "x - x^3"}), [[-2, 2]], dt=0.1, steps=100, runs=30).draw(0)
    labels = pd.read_csv(predict(dk.find_basins(data), {"x": [-0.5, 1.5, 9]}))
    assert labels["basin"].tolist() == [0, 1, -1]


def test_predict_applies_map_and_inverse(predict):
    spiral = Linear([[-0.3, 1], [-1, -0.3]])
    a, b = (
        Simulation(system, [[-1, 1]] * 2, dt=0.1, steps=10, runs=60).draw(seed)
        for seed, system in enumerate([spiral, Conjugate(spiral, {"u": "2*x1", "v": "x2 + 1"})])
    )
    h = dk.match(a, b, pins=([[0.5, 0.2]], [[1.0, 1.2]]))
    assert_allclose(pd.read_csv(predict(h, {"x1": [0.1], "x2": [-0.4]})), [[0.2, 0.6]], atol=1e-6)
    preimages = pd.read_csv(predict(h, {"u": [0.2], "v": [0.6]}, "task.inverse=true"))
    assert_allclose(preimages[["x1", "x2"]], [[0.1, -0.4]], atol=1e-6)


def test_predict_evaluates_eigenfunction(predict):
    eigenfunction = dk.eigenfunction(dk.System({"x": "-x"}), "x**2", rate=-2)
    values = pd.read_csv(predict(eigenfunction, {"x": [0.5, 3.0]}))
    assert_allclose(values[["real", "imaginary"]], [[0.25, 0], [9, 0]])


def test_predict_rejects_unsupported_result(predict):
    with pytest.raises(SystemExit, match="got a System"):
        predict(dk.System({"x": "-x"}), {"x": [0.5]})


def test_fit_and_predict_keep_observation_shape(launch, tmp_path):
    times = np.arange(40)[:, None, None]
    field = 0.98**times * np.sin(np.arange(12).reshape(3, 4) - 0.3 * times)
    np.save(tmp_path / "field.npy", field)
    np.save(tmp_path / "start.npy", field[5])
    options = ["data.dt=1", "data.observation_shape=[3,4]", "task.rank=2", "task.delays=0"]
    directory = launch("data=file", f"data.path={tmp_path / 'field.npy'}", *options)
    assert json.loads((directory / "metrics.json").read_text())["rmse"]["all"] < 1e-9
    files = [f"checkpoint={directory / 'model.ckpt'}", f"data.path={tmp_path / 'start.npy'}"]
    output = launch("task=predict", "data=file", "task.steps=10", *files) / "forecasts.npy"
    assert_allclose(np.load(output), field[None, 5:16], atol=1e-9)


def test_predict_rejects_level_before_writing(predict, tmp_path):
    model = dk.fit(dk.Trajectories(0.9 ** np.arange(30), dt=1, names=["x"]))
    with pytest.raises(SystemExit, match=r"`task\.level` must be a probability"):
        predict(model, {"x": [0.5]}, "task.level=90")
    assert not list(tmp_path.glob("*/forecasts.csv"))
