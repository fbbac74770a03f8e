import json
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import deepkoop as dk

SMALL = (
    *("task=train", "data=duffing", "data.runs=30", "data.steps=6", "task.batches_per_epoch=3"),
    *("task.latent_dim=3", "trainer.max_epochs=2", "task.batch_size=16"),
)
POINTS = np.array([[0.3, -0.2], [1.0, 0.5]])
USER_MODULE = """
import torch

class Waves(torch.nn.Linear):
    def forward(self, windows):
        return super().forward(windows).sin()

def compute_error(output, batch, power):
    return (output.predictions - batch.observations[:, 1:]).abs().pow(power).mean()
"""


def read_metrics(output_directory):
    return json.loads((output_directory / "metrics.json").read_text())


def test_job_logs_to_tensorboard_and_its_checkpoints_evaluate_and_resume(launch):
    directory = launch(*SMALL, "scheduler=constant")
    events = EventAccumulator(str(directory)).Reload()
    assert [event.step for event in events.Scalars("val/prediction")][:2] == [2, 5]
    assert {"train/loss", "train/linearity", "rmse/x"} <= set(events.Tags()["scalars"])
    assert {"training/spectrum", "training/forecasts"} <= set(events.Tags()["images"])
    assert events.PluginTagToContent("hparams")
    evaluation = launch("task=evaluate", f"checkpoint={directory / 'checkpoints/best.ckpt'}")
    assert read_metrics(evaluation)["rmse"] == pytest.approx(read_metrics(directory)["rmse"])
    longer = *SMALL, "scheduler=constant", "trainer.max_epochs=3", "logger=csv"
    resumed = launch(*longer, f"resume={directory / 'checkpoints/last.ckpt'}")
    first, second = (
        dk.load(x / "model.ckpt").predict(POINTS, 3) for x in (launch(*longer), resumed)
    )
    assert np.array_equal(first, second)


def test_config_directory_supplies_users_classes(launch, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    files = {
        "user_parts.py": USER_MODULE,
        "encoder/waves.yaml": "{_target_: user_parts.Waves, in_features: 2, out_features: 3}",
        "loss/power.yaml": "{_target_: deepkoop.losses.WeightedSum, terms: "
        "{error: {_target_: user_parts.compute_error, power: 1}}}",
    }
    for name, text in files.items():
        (path := tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    overrides = "encoder=waves", "loss=power", "callbacks=early_stopping", "logger=csv"
    directory = launch(f"--config-dir={tmp_path / 'mine'}", *SMALL, *overrides)
    model = dk.load(directory / "model.ckpt", classes=[sys.modules["user_parts"].Waves])
    assert np.abs(model.encode_observations(1e3 * POINTS)).max() <= 1


def test_two_processes_match_one_and_run_sweep_once(launch, tmp_path):
    options = *SMALL, "task.batches_per_epoch=10", "operator=least_squares", "logger=csv"
    options += "task.batch_size=15", "trainer.log_every_n_steps=1"
    single = launch(*options)
    command = [sys.executable, "-m", "deepkoop", "-m", *options, "trainer=ddp"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    (distributed,) = tmp_path.glob("outputs/*/*/")
    expected, actual = read_metrics(single), read_metrics(distributed)
    assert actual["epoch"] == 2
    for name in ("train/loss", "val/loss", "held_out"):
        assert actual[name] == pytest.approx(expected[name], abs=1e-4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=-1", "Cannot build `optimizer`: `lr` must be"),
        ("+scheduler.gamma=3", "Cannot build `scheduler`"),
        ("+trainer.epochs=3", "Cannot build `trainer`"),
        ("loss.prediction=-1", "weights.prediction"),
        ("operator=state_dependent", r"needs latent vectors of shape \(2,\)"),
        ("resume=missing.ckpt", "no checkpoint file"),
    ],
)
def test_command_rejects_invalid_training_setting(launch, override, message):
    with pytest.raises(SystemExit, match=message):
        launch(*SMALL, override)
