import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import deepkoop as dk

EVALUATE = Path(__file__).parents[2] / "scripts" / "evaluate.py"


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def write_spiral(path, phase=0.0, names=("left", "right")):
    times = 0.1 * np.arange(200)
    spiral = np.exp((-0.1 + 2j) * times + 1j * phase)
    pd.DataFrame({"time": times, names[0]: spiral.real, names[1]: spiral.imag}).to_csv(
        path, index=False
    )
    return path


def test_fit_writes_metrics_and_figures_to_tensorboard(launch):
    directory = launch("experiment=edmd_toggle", "task.horizon=5")
    assert dk.load(directory / "model.ckpt").operator.shape == (30, 30)
    events = EventAccumulator(str(directory)).Reload()
    assert (
        events.Scalars("unit_multipliers")[0].value
        == read_metrics(directory)["unit_multipliers"]
        == 2
    )
    assert {"portrait", "spectrum", "unit_eigenfunctions"} <= set(events.Tags()["images"])
    assert {f"{tag}.png" for tag in events.Tags()["images"]} == {
        path.name for path in (directory / "figures").iterdir()
    }


def test_evaluate_script_uses_stored_settings(launch, tmp_path):
    directory = launch("data=duffing", "data.steps=20", "dictionary=polynomials", "task.horizon=7")
    subprocess.run(
        [sys.executable, EVALUATE, directory / "model.ckpt", "seed=1"], cwd=tmp_path, check=True
    )
    (evaluation_directory,) = (tmp_path / "outputs").glob("evaluate_*")
    assert read_metrics(evaluation_directory)["horizon"] == 7
    assert read_metrics(evaluation_directory)["rmse"] != read_metrics(directory)["rmse"]
    assert read_metrics(evaluation_directory)["rmse"]["x"] < 1e-4
    assert (evaluation_directory / "figures" / "forecasts.png").exists()


def test_evaluate_scores_file_checkpoint_only_with_data(launch, tmp_path):
    directory = launch("data=file", f"data.path={write_spiral(tmp_path / 'train.csv')}")
    evaluate = ["task=evaluate", f"checkpoint={directory / 'model.ckpt'}"]
    test = write_spiral(tmp_path / "test.csv", phase=1.0)
    pd.read_csv(test)[["right", "time", "left"]].to_csv(test, index=False)
    metrics = read_metrics(launch(*evaluate, "data=file", f"data.path={test}", "task.horizon=100"))
    assert metrics["rmse"] == pytest.approx({"left": 0, "right": 0}, abs=1e-9)
    assert "rmse" not in read_metrics(launch(*evaluate))


def test_report_escapes_state_names(launch, tmp_path):
    path = write_spiral(tmp_path / "runs.csv", names=("<b>cost", r"$\nosuch$"))
    page = (launch("data=file", f"data.path={path}", render=True) / "report.html").read_text()
    assert "&lt;b&gt;cost" in page
    assert "<b>" not in page


def test_data_target_is_called_with_seed(launch, tmp_path, monkeypatch):
    (tmp_path / "decay_loader.py").write_text(
        "import deepkoop as dk\n"
        "def load_decay(length, seed):\n"
        "    return dk.Trajectories([(seed / 10) ** k for k in range(length)], dt=1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    directory = launch("++data={_target_: decay_loader.load_decay, length: 40}", "seed=4")
    assert dk.load(directory / "model.ckpt").predict([[1.0]], 1)[0, 1] == pytest.approx(0.8)
