import json

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import deepkoop as dk
from deepkoop.api import learn_presets
from deepkoop.serialization import file
from deepkoop.tasks import training
from deepkoop.training.dictionaries import data as training_data

DUFFING = (
    *("experiment=learn_duffing", "data.runs=30", "learn.hidden=[8]", "learn.outputs=4"),
    *("learn.rounds=3", "learn.optimizer=adam"),
)
POINTS = np.array([[0.3, -0.2], [1.0, 0.5]])


@pytest.fixture(autouse=True)
def short_epochs(monkeypatch):
    monkeypatch.setattr(training_data, "MINIBATCHES_PER_EPOCH", 5)
    monkeypatch.setattr(learn_presets, "MAX_PAIRS_PER_SYSTEM", 300)


def read_metrics(output_directory):
    return json.loads((output_directory / "metrics.json").read_text())


def inject_error_in_epoch_two(monkeypatch, module, name, error):
    original, calls = getattr(module, name), []

    def call_or_raise(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise error
        return original(*arguments)

    monkeypatch.setattr(module, name, call_or_raise)


def test_match_task_logs_each_epoch_and_checkpoint_evaluates(launch):
    output_directory = launch(
        "experiment=match_van_der_pol", "data.runs=100", "learn.hidden=[10,10]", "learn.rounds=3"
    )
    metrics, events = (
        read_metrics(output_directory),
        EventAccumulator(str(output_directory)).Reload(),
    )
    assert metrics["error"] < 0.005
    assert metrics["held_out_error"] < metrics["untrained_held_out_error"] / 3
    for name in ("loss", "held_out_loss", "held_out_error", "spectral_gap", "error"):
        logged = events.Scalars(f"training/{name}")
        assert [event.step for event in logged] == [0, 1, 2, 3]
        assert logged[0].value == pytest.approx(metrics[f"untrained_{name}"])
    evaluation = launch("task=evaluate", f"checkpoint={output_directory / 'dictionary.ckpt'}")
    assert read_metrics(evaluation)["error"] == pytest.approx(metrics["error"])


def test_interrupted_job_evaluates_and_resumes_to_identical_model(
    launch, tmp_path, monkeypatch, capsys
):
    uninterrupted = launch(*DUFFING)
    inject_error_in_epoch_two(monkeypatch, training, "save", KeyboardInterrupt)
    with pytest.raises(SystemExit, match="130"):
        launch(*DUFFING)
    checkpoint = tmp_path / "run1" / "dictionary.ckpt"
    assert f"resume={checkpoint}" in capsys.readouterr().err
    assert read_metrics(launch("task=evaluate", f"checkpoint={checkpoint}"))["rounds"] == 1
    resumed = launch(*DUFFING, f"resume={checkpoint}")
    first, second = (
        dk.load(output_directory / "model.ckpt") for output_directory in (uninterrupted, resumed)
    )
    assert np.array_equal(first.predict(POINTS, 10), second.predict(POINTS, 10))


def test_last_checkpoint_loads_when_disk_is_full(launch, tmp_path, monkeypatch):
    inject_error_in_epoch_two(monkeypatch, file.os, "fsync", OSError(28, "No space left on device"))
    with pytest.raises(SystemExit, match="No space left"):
        launch(*DUFFING)
    assert np.isfinite(dk.load(tmp_path / "run0" / "dictionary.ckpt")(POINTS)).all()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+learn.epochs=3", "no setting learn.epochs"),
        ("+learn.seed=3", "no setting learn.seed"),
        ("dictionary=rbf", "no other dictionary"),
        ("learn=principal", "For one system, `method`"),
        ("resume=missing.ckpt", "no checkpoint file"),
    ],
)
def test_command_rejects_invalid_learn_setting(launch, override, message):
    with pytest.raises(SystemExit, match=message):
        launch("experiment=learn_duffing", "data.runs=30", override)
