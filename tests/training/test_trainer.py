import copy
import logging
import random
import signal
import sys

import numpy as np
import pytest
import torch

import deepkoop as dk
from deepkoop.systems import Duffing, random_starts
from deepkoop.training.dictionaries import data as training_data
from deepkoop.training.dictionaries import forecast

POINTS = random_starts([[-2, 2], [-2, 2]], 20)
DATA = dk.simulate(Duffing(), POINTS, dt=0.25, steps=10)


@pytest.fixture(autouse=True)
def short_epochs(monkeypatch):
    monkeypatch.setattr(training_data, "MINIBATCHES_PER_EPOCH", 5)
    monkeypatch.setitem(forecast.LBFGS_OPTIONS, "max_iter", 5)


def learn_small(data=DATA, **options):
    return dk.learn(data, **{"hidden": [8], "outputs": 4, "rounds": 3, "progress": False} | options)


def test_seed_determines_result():
    assert np.array_equal(learn_small(seed=1)(POINTS), learn_small(seed=1)(POINTS))
    assert not np.allclose(learn_small(seed=1)(POINTS), learn_small(seed=2)(POINTS))


def test_zero_epochs_return_untrained_network():
    epochs = []
    learn_small(callback=epochs.append)
    assert [progress.round for progress in epochs] == [0, 1, 2, 3]
    assert np.array_equal(learn_small(rounds=0)(POINTS), epochs[0].dictionary(POINTS))


def test_early_stopping_returns_best_epoch():
    noise = dk.Trajectories(np.random.default_rng(0).normal(size=(10, 8, 2)), dt=1.0)
    epochs = []
    result = learn_small(noise, rounds=200, optimizer="lbfgs", callback=epochs.append)
    best = min(epochs, key=lambda progress: progress.metrics["held_out_loss"])
    assert epochs[-1].round == best.round + forecast.ForecastModule.early_stopping_epochs
    assert np.array_equal(result(POINTS), best.dictionary(POINTS))


def test_nan_loss_raises_with_best_dictionary(monkeypatch):
    epochs = []

    def inject_nan(progress):
        epochs.append(progress)
        if progress.round == 1:
            monkeypatch.setattr(forecast, "LINEAR_WEIGHT", np.nan)

    with pytest.raises(dk.TrainingError, match="epoch 2") as caught:
        learn_small(callback=inject_nan)
    assert np.array_equal(caught.value.dictionary(POINTS), epochs[-1].best(POINTS))


@pytest.mark.parametrize("epoch_index", [0, 3, 9, 10])
def test_resumed_training_equals_uninterrupted_training(epoch_index):
    epochs, resumed_epochs = [], []
    uninterrupted = learn_small(rounds=10, callback=epochs.append)
    resumed = learn_small(
        rounds=10, resume=epochs[epoch_index].state, callback=resumed_epochs.append
    )
    assert [epoch.metrics for epoch in resumed_epochs] == [
        epoch.metrics for epoch in epochs[epoch_index:]
    ]
    assert np.array_equal(resumed(POINTS), uninterrupted(POINTS))


@pytest.mark.parametrize("change", [{"seed": 1}, {"horizon": 5}, {"hidden": [9]}])
def test_resume_rejects_state_of_different_training(change):
    epochs = []
    learn_small(rounds=0, callback=epochs.append)
    with pytest.raises(dk.DeepKoopError, match="Resume with the data"):
        learn_small(**change, resume=epochs[0].state)


def test_keyboard_interrupt_propagates_and_restores_handler():
    def raise_interrupt(progress):
        if progress.round == 1:
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        learn_small(callback=raise_interrupt)
    assert signal.getsignal(signal.SIGINT) is handler


def test_sigterm_exits_with_nonzero_status():
    def send_sigterm(progress):
        if progress.round == 1:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        learn_small(callback=send_sigterm)


def test_training_changes_no_global_state_and_writes_nothing(
    tmp_path, monkeypatch, capfd, caplog, recwarn
):
    def get_global_state():
        logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
        seeds = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return seeds, torch.get_default_dtype(), logger.getEffectiveLevel(), list(logger.filters)

    monkeypatch.chdir(tmp_path)
    before = get_global_state()
    dictionary = learn_small()
    assert get_global_state() == before
    assert (list(tmp_path.iterdir()), caplog.text, len(recwarn)) == ([], "", 0)
    assert capfd.readouterr() == ("", "")
    assert not dictionary(torch.ones(1, 2)).requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_learn_trains_when_gradients_are_disabled(mode):
    epochs = []
    with mode():
        dictionary = learn_small(callback=epochs.append)
        resumed = learn_small(resume=copy.deepcopy(epochs[1].state))
        assert not torch.is_grad_enabled()
    expected = learn_small()(POINTS)
    assert np.array_equal(dictionary(POINTS), expected)
    assert np.array_equal(resumed(POINTS), expected)


def test_progress_shows_bar_on_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    learn_small(progress=True)
    output = capsys.readouterr().err
    assert "\rTraining" in output
    assert "Training: epoch" not in output


@pytest.mark.parametrize(("rounds", "expected"), [(0, [0]), (11, [0, 3, 6, 9, 11])])
def test_progress_prints_few_plain_lines_when_redirected(capsys, rounds, expected):
    learn_small(rounds=rounds, progress=True)
    output, errors = capsys.readouterr()
    assert not output
    assert "\r" not in errors
    prefixes = [line.split(", validation loss ")[0] for line in errors.splitlines()]
    assert prefixes == [f"Training: epoch {epoch}/{rounds}" for epoch in expected]


def test_learn_ignores_hpc_checkpoint_in_working_directory(tmp_path, monkeypatch):
    expected = learn_small()(POINTS)
    torch.save({"state_dict": {"other.weight": torch.ones(1)}}, tmp_path / "hpc_ckpt_1.ckpt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_NTASKS", "1")  # Lightning looks for the file in a SLURM job.
    assert np.array_equal(learn_small()(POINTS), expected)


def test_learn_rejects_callback_that_is_not_callable():
    data = dk.Trajectories(0.9 ** np.arange(20.0).reshape(2, 10, 1), 0.1)
    with pytest.raises(dk.ArgumentError, match="`callback`"):
        dk.learn(data, callback=3)
