import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

INPUTS = np.random.default_rng(0).uniform(-1, 1, 300)
# y[k + 1] = 1.2 y[k] - 0.5 y[k - 1] + u[k], which needs one delay.
OUTPUTS = lfilter([0, 1], [1, -1.2, 0.5], INPUTS)
RECORD = pd.DataFrame({"time": 0.5 * np.arange(300), "y": OUTPUTS, "u": INPUTS})


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_fit_evaluate_and_predict_use_controls(launch, tmp_path):
    for name, rows in {
        "train": RECORD[:200],
        "past": RECORD[200:281],
        "next": RECORD[280:],
    }.items():
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    directory = launch(
        "data=file",
        f"data.path={tmp_path / 'train.csv'}",
        "data.controls=u",
        "task.delays=1",
        "dictionary=identity",
    )
    files = f"checkpoint={directory / 'model.ckpt'}", f"data.path={tmp_path / 'past.csv'}"
    assert (
        read_metrics(launch("task=evaluate", "data=file", *files, "task.horizon=9"))["rmse"]["y"]
        < 1e-7
    )
    predict = "task=predict", "data=file", *files
    future = f"task.control_file={tmp_path / 'next.csv'}"
    forecasts = pd.read_csv(launch(*predict, future, "task.steps=19") / "forecasts.csv")
    assert_allclose(forecasts[["y", "u"]], RECORD[280:][["y", "u"]], atol=1e-7)
    forecasts = pd.read_csv(launch(*predict, "task.controls=[0.3]") / "forecasts.csv")
    assert forecasts["y"].iloc[-1] == pytest.approx(1.0)
    with pytest.raises(SystemExit, match="steps=19"):
        launch(*predict, future)
    with pytest.raises(SystemExit, match="has the controls u"):
        launch(*predict)
    RECORD.assign(time=5 * RECORD.time).to_csv(slow := tmp_path / "slow.csv", index=False)
    with pytest.raises(SystemExit, match=r"got 1 at dt 2\.5"):
        launch(*predict, f"task.control_file={slow}")
    with pytest.raises(SystemExit, match=r"these data have dt 2\.5"):
        launch(*predict, "task.controls=[0.3]", f"data.path={slow}")


def test_basins_are_scored_at_constant_controls(launch):
    system = "data.system.equations={x: 'x - x^3 + u'}", "data.system.controls=[u]"
    data = "data.controls={u: [-0.6, 0.6]}", "data.box=[[-1.5,1.5]]", "data.steps=30"
    options = (
        "dictionary=polynomials",
        "dictionary.degree=7",
        "task.delays=0",
        "task.controls=[0.2]",
    )
    metrics = read_metrics(launch("task=basins", "data=equations", *system, *data, *options))
    locations = [attractor["location"][0] for attractor in metrics["attractors"]]
    assert_allclose(locations, np.sort(np.roots([-1, 0, 1, 0.2]))[::2], atol=1e-3)
    assert metrics["accuracy"] > 0.99
