"""Version 1 training checkpoints resume from their weights, and can be evaluated."""

import json

import numpy as np
import pytest
from freeze_checkpoints import BOX, COMMANDS, DIRECTORY, NODE

import deepkoop as dk
from deepkoop.api.match import build_matcher
from deepkoop.matching.scores import compute_map_error
from deepkoop.serialization.records import load_record
from deepkoop.systems import Simulation
from deepkoop.tasks.match import TEST_POINT_COUNT

CHECKPOINTS = DIRECTORY.with_name("version_1")
COMMAND_NAMES = ["command_forecast", "command_principal", "command_full_spectrum"]
POINTS = np.array([[0.3, -0.2], [0.1, 0.4]])


def compute_features(dictionary):
    is_pair = isinstance(dictionary, dk.DictionaryPair)
    return [dictionary.source(POINTS), dictionary.target(POINTS)] if is_pair else dictionary(POINTS)


def resume_one_epoch(record, *datasets, **options):
    """Check the restored weights, and return the loss before and after one more epoch."""
    state, epochs = record.training["state"], []
    last_epoch = len(state["history"]) - 1
    options |= {"rounds": last_epoch + 1, "progress": False}
    dk.learn(*datasets, **options, resume=state, callback=epochs.append)
    restored, trained = epochs
    assert (restored.round, trained.round) == (last_epoch, last_epoch + 1)
    expected = compute_features(record.result)
    np.testing.assert_allclose(compute_features(restored.best), expected, atol=1e-6)
    for name, value in state["weights"].items():
        np.testing.assert_array_equal(restored.state["weights"][name], value)
    return restored.metrics["loss"], trained.metrics["loss"]


def test_learn_resumes_library_checkpoint():
    record, data = load_record(CHECKPOINTS / "training.ckpt"), Simulation(NODE, BOX, 0.25, 5, 30)
    losses = resume_one_epoch(record, data.draw(0), hidden=[3], outputs=1, optimizer="lbfgs")
    # The system is linear, so the loss stays at its lower bound.
    assert losses == pytest.approx([4 * np.log(1e-22)] * 2, rel=1e-3)


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_learn_resumes_command_checkpoint(name):
    record = load_record(CHECKPOINTS / f"{name}.ckpt")
    datasets = [simulation.draw(0, role) for role, simulation in sorted(record.simulations.items())]
    pins = record.training["pins"] if name == "command_principal" else None
    before, after = resume_one_epoch(record, *datasets, pins=pins, **record.settings["learn"])
    assert after < before


@pytest.mark.filterwarnings("ignore::deepkoop.exceptions.DeepKoopWarning")
@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_command_resumes_checkpoint(launch, name):
    path = CHECKPOINTS / f"{name}.ckpt"
    output_directory = launch(*COMMANDS[name][1:], "learn.rounds=3", f"resume={path}")
    stored = load_record(path).training["state"]["history"]
    *restored, trained = load_record(output_directory / "dictionary.ckpt").training["state"][
        "history"
    ]
    assert restored == stored
    assert trained["loss"] < stored[-1]["loss"]


@pytest.mark.filterwarnings("ignore::deepkoop.exceptions.DeepKoopWarning")
@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_evaluate_scores_command_checkpoint(launch, name):
    path = CHECKPOINTS / f"{name}.ckpt"
    output_directory = launch("task=evaluate", f"checkpoint={path}")
    metrics = json.loads((output_directory / "metrics.json").read_text())
    best = load_record(path).training["history"][metrics["best_round"]]
    assert metrics["rounds"] == 2
    assert metrics["held_out_loss"] == best["held_out_loss"]
    # The stored history has no forecast error or residual, so these come from the evaluation.
    assert metrics.keys() - best.keys() - {"rounds", "best_round"} > {
        f"untrained_{x}" for x in best
    }
    if "error" in best:
        # The stored error covers all points. Evaluation excludes those above `max_map_error`.
        assert 0 < metrics["error"] <= best["error"]
        assert 0 < metrics["mapped"] < best["mapped"]


@pytest.mark.filterwarnings("ignore::deepkoop.exceptions.DeepKoopWarning")
@pytest.mark.parametrize("name", ["command_principal", "command_full_spectrum"])
def test_loaded_pair_reproduces_stored_map_error(name):
    record = load_record(CHECKPOINTS / f"{name}.ckpt")
    training, task, simulations = record.training, record.settings["task"], record.simulations
    datasets = [simulation.draw(0, role) for role, simulation in sorted(simulations.items())]
    matcher = build_matcher(*datasets, pins=training["pins"], seed=0)
    h = matcher.fit_map(record.result, method=task["method"], polish=False, estimate_errors=False)
    points = simulations["data"].draw_initial_conditions(TEST_POINT_COUNT, 0)
    expected = simulations["target"].system.forward(points)
    error = compute_map_error(h.images(points), expected, relative=task["relative_error"])
    best = training["history"][training["state"]["best_round"]]
    assert error == pytest.approx(best["error"], rel=0.2)
