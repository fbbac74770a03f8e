import subprocess
import sys

import pandas as pd
import pytest

SMALL_FIT = ["data=linear", "data.runs=10", "data.steps=20", "dictionary=identity", "task.ridge=0"]
SMALL_FIT += ["task.horizon=20"]


@pytest.mark.parametrize("launcher", ["parallel", "submitit_local"])
def test_summarize_tabulates_every_job_of_sweep(launch, tmp_path, launcher):
    command = [sys.executable, "-m", "deepkoop", "-m", *SMALL_FIT, "data.noise=0,0.1"]
    subprocess.run([*command, f"hydra/launcher={launcher}"], cwd=tmp_path, check=True)
    directory = launch(
        "task=summarize", f"task.sweep={tmp_path / 'outputs'}", "task.metric=rmse/x1", render=True
    )
    errors = pd.read_csv(directory / "summary.csv").set_index("data.noise")["rmse/x1"]
    assert errors[0] < 1e-9 < 1e-2 < errors[0.1]
    assert (directory / "figures" / "summary.png").exists()


def test_sweep_continues_after_failed_job(launch, tmp_path, capsys):
    command = [sys.executable, "-m", "deepkoop", "-m", *SMALL_FIT, "data.dt=-1,0.1"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    assert "`dt` must be a finite positive number" in process.stderr
    assert "Traceback" not in process.stderr
    directory = launch("task=summarize", f"task.sweep={tmp_path / 'outputs'}")
    assert len(pd.read_csv(directory / "summary.csv")) == 1
    assert "did not finish: 0_fit" in capsys.readouterr().err
