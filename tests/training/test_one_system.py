import numpy as np
import pytest
import torch

import deepkoop as dk
from deepkoop.api import learn_presets
from deepkoop.data.splitting import split_trajectories
from deepkoop.numerics.devices import CPU
from deepkoop.systems import Duffing, Linear, random_starts
from deepkoop.training.dictionaries import data as training_data

BOUNDS = [[-2, 2], [-2, 2]]
SMALL_NETWORK = {"hidden": [16], "outputs": 8, "progress": False}


@pytest.fixture(autouse=True)
def short_epochs(monkeypatch):
    monkeypatch.setattr(training_data, "MINIBATCHES_PER_EPOCH", 20)


def simulate_duffing(count, steps=10, seed=0):
    return dk.simulate(Duffing(), random_starts(BOUNDS, count, seed=seed), dt=0.25, steps=steps)


def learn_with_history(data, **options):
    epochs = []
    return dk.learn(data, **SMALL_NETWORK | options, callback=epochs.append), epochs


def compute_linear_error(data, dictionary):
    expected = np.stack(simulate_duffing(100, seed=1).runs)
    model = dk.fit(data, dictionary=dictionary, ridge=0.0)
    return np.sqrt(np.mean((model.predict(expected[:, 0], steps=10, linear=True) - expected) ** 2))


@pytest.mark.parametrize(("optimizer", "rounds"), [("auto", 10), ("lbfgs", 2), ("adam", 25)])
def test_training_reduces_linear_error_on_test_set(optimizer, rounds):
    data = simulate_duffing(100)
    trained, epochs = learn_with_history(data, optimizer=optimizer, rounds=rounds)
    assert compute_linear_error(data, trained) < 0.6 * compute_linear_error(
        data, epochs[0].dictionary
    )


def test_only_small_data_get_full_batch_epochs(monkeypatch):
    monkeypatch.setattr(learn_presets, "MAX_FULL_BATCH_PAIRS", 300)
    modules = [
        learn_presets.build_forecast_module(simulate_duffing(n), 0, CPU, rounds=10)
        for n in (30, 60)
    ]
    assert [module.datamodule.minibatch_epochs for module in modules] == [8, 10]


def test_features_are_invariant_to_units():
    data, scale, offset = simulate_duffing(30), np.array([1e-4, 1e3]), np.array([0.0, 1e5])
    rescaled = dk.Trajectories(np.stack(data.runs) * scale + offset, dt=60.0)
    first, second = (
        dk.learn(dataset, **SMALL_NETWORK, optimizer="adam", rounds=1)
        for dataset in (data, rescaled)
    )
    points = random_starts(BOUNDS, 20, seed=2)
    np.testing.assert_allclose(
        second(points * scale + offset)[:, 3:], first(points)[:, 3:], atol=1e-4
    )


def test_loss_is_finite_and_decreases_with_large_values_and_long_horizon():
    data = dk.Trajectories(1e3 * np.stack(simulate_duffing(20, steps=60).runs), dt=0.25)
    _, epochs = learn_with_history(data, horizon=50, rounds=2)
    assert -np.inf < epochs[-1].metrics["loss"] < epochs[0].metrics["loss"]


def test_eigenvalues_are_exact_with_constant_and_duplicate_columns():
    system = Linear([[-0.2, 1], [-1, -0.2]])
    samples = np.stack(dk.simulate(system, random_starts(BOUNDS, 20), dt=0.1, steps=20).runs)
    padded = np.concatenate([samples, 2 * samples[..., :1], np.ones_like(samples[..., :1])], axis=2)
    data = dk.Trajectories(padded, dt=0.1)
    model = dk.fit(data, dictionary=dk.learn(data, **SMALL_NETWORK, rounds=2), ridge=0.0)
    assert np.abs(model.spectrum.rates - (-0.2 + 1j)).min() < 1e-6


def test_batches_stay_within_trajectories():
    data = dk.Trajectories([100 * i + np.arange(3.0 + i)[:, None] for i in range(20)], dt=1.0)
    datamodule = training_data.PairDataModule([data], lags=[2], max_pairs=500, horizon=5)
    batches = (*datamodule.full_batches, *datamodule.validation_batches)
    for batch in batches:
        states, next_states = batch.gather_pairs(batch.states)
        assert (next_states - states == 2).all()
        assert ((batch.targets[..., 0] - states == torch.arange(1, 6)) == batch.mask).all()
    training, validation = (set((batch.states // 100).flatten().tolist()) for batch in batches)
    assert not training & validation


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": -1}, "`rounds` must be"),
        ({"horizon": 0}, "`horizon` must be"),
        ({"horizon": 10**6}, "`horizon` times 2 states must be at most"),
        ({"hidden": []}, "hidden.? must list"),
        ({"hidden": [4000, 4000]}, "Reduce `hidden`"),
        ({"outputs": 400}, "too few to fit"),
        ({"optimizer": "sgd"}, "`optimizer` must be one of"),
        ({"method": "principal"}, "For one system, `method`"),
        ({"similarity": 100}, "`similarity` does not apply"),
        ({"pins": ([[0, 0]], [[0, 0]])}, "`pins` does not apply"),
        ({"device": "gpu"}, "on the device gpu"),
        ({"resume": {}}, "`resume` must be"),
    ],
)
def test_learn_rejects_invalid_option(options, message):
    with pytest.raises(dk.DeepKoopError, match=message):
        dk.learn(simulate_duffing(30), **SMALL_NETWORK | options)


def test_learn_rejects_too_few_samples():
    with pytest.raises(dk.DataError, match="too short"):
        dk.learn(dk.Trajectories(np.array([8.0, 4, 2, 1]), dt=1.0))


@pytest.mark.parametrize(("count", "validation_count"), [(2, 1), (9, 1), (23, 4)])
def test_split_validates_on_first_fifth_of_seeded_permutation(count, validation_count):
    # Stored training states resume only on this split. Trajectory 0 has no pair.
    data = dk.Trajectories([np.full((1 + min(i, 3), 1), i) for i in range(count + 1)], dt=1.0)
    order = np.random.default_rng(7).permutation(np.arange(1, count + 1))
    training, validation = (
        [x[0, 0] for x in part.runs] for part in split_trajectories(data, seed=7)
    )
    assert training == sorted(order[validation_count:])
    assert validation == sorted(order[:validation_count])


def test_split_validates_on_end_of_single_trajectory():
    training, validation = split_trajectories(dk.Trajectories(np.arange(20.0), dt=1.0), seed=0)
    assert training.runs[0].ravel().tolist() == list(range(16))
    assert validation.runs[0].ravel().tolist() == [16, 17, 18, 19]
