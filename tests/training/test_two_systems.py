import numpy as np
import pytest
import torch

import deepkoop as dk
from deepkoop.api import learn_presets
from deepkoop.numerics.tensors import draw_normal
from deepkoop.systems import Duffing, Linear, Quadratic, VanDerPol, random_starts
from deepkoop.training.dictionaries.encoder import build_trunk, compute_trunk_jacobian
from deepkoop.training.dictionaries.module import compute_spectral_gap
from deepkoop.training.dictionaries.similarity import compute_similar_operators

BOUNDS = [[-0.5, 0.5], [-0.5, 0.5]]
TEST_POINTS = 0.7 * random_starts(BOUNDS, 100, seed=9)
PIN = np.array([[0.24, -0.18]])


def apply_log_map(points):
    return np.log(1.2 + np.exp(-1.5 * points))


def simulate_data(system, *, seed=0, dt=0.1, transform=np.asarray, noise=0.0, bounds=BOUNDS):
    data = dk.simulate(system, random_starts(bounds, 100, seed=seed), dt=dt, steps=20, noise=noise)
    return dk.Trajectories(transform(np.stack(data.runs)), dt)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(learn_presets, "MAX_PAIRS_PER_SYSTEM", 400)


@pytest.fixture(scope="module")
def pair():
    system = VanDerPol(reverse=True)
    return simulate_data(system), simulate_data(system, seed=1, transform=apply_log_map)


def compute_map_error(a, b, dictionary, method="principal"):
    # Every test point is scored, including those that the default would exclude as inaccurate.
    keywords = {"method": method, "polish": False, "options": dk.MatchOptions(max_map_error=100)}
    h = dk.match(a, b, pins=(PIN, apply_log_map(PIN)), dictionary=dictionary, **keywords)
    return np.nanmean(np.abs(h(TEST_POINTS) / apply_log_map(TEST_POINTS) - 1))


def test_shared_encoder_reduces_map_error_and_aligns_latent_spaces(pair):
    epochs = []
    trained = dk.learn(
        *pair, pins=(PIN, apply_log_map(PIN)), rounds=6, progress=False, callback=epochs.append
    )
    assert compute_map_error(*pair, trained) < min(
        1e-3, compute_map_error(*pair, epochs[0].dictionary) / 5
    )
    source, target = (
        trained.source(TEST_POINTS)[:, 3:],
        trained.target(apply_log_map(TEST_POINTS))[:, 3:],
    )
    np.testing.assert_allclose(source, target, atol=0.02)
    for source_layer, target_layer in zip(
        trained.source.layers[:-1], trained.target.layers[:-1], strict=True
    ):
        assert torch.equal(source_layer, target_layer)


def test_real_eigenfunctions_are_learned_without_pins_and_with_different_dt():
    a, b = simulate_data(Quadratic()), simulate_data(Linear([[-1, 0], [0, -0.7]]), seed=1, dt=0.07)
    learned = dk.learn(a, b, hidden=[12, 12], rounds=5, progress=False).source(TEST_POINTS)[:, 3:]
    fast = TEST_POINTS[:, 0] - TEST_POINTS[:, 1] ** 2
    for values, expected in zip(learned.T, (TEST_POINTS[:, 1] - fast**2, fast), strict=True):
        np.testing.assert_allclose(
            values * (expected @ expected) / (expected @ values), expected, atol=5e-3
        )


def test_shared_encoder_is_accurate_on_noisy_data():
    system = VanDerPol(reverse=True)
    a, b = (
        simulate_data(system, noise=0.002),
        simulate_data(system, seed=1, noise=0.002, transform=apply_log_map),
    )
    assert compute_map_error(a, b, dk.learn(a, b, hidden=[12, 12], rounds=4, progress=False)) < 0.01


def test_full_spectrum_reduces_loss_tenfold_and_spectral_gap(pair):
    epochs = []
    learned = dk.learn(
        *pair,
        method="full_spectrum",
        similarity=100,
        rounds=8,
        progress=False,
        callback=epochs.append,
    )
    first, last = epochs[0].metrics, epochs[-1].metrics
    assert last["held_out_loss"] < first["held_out_loss"] / 10
    assert last["spectral_gap_after_similarity"] < last["spectral_gap"] < first["spectral_gap"] / 2
    assert learned.source(TEST_POINTS).shape == (100, 8)
    assert np.array_equal(learned.source(TEST_POINTS), learned.target(TEST_POINTS))
    assert compute_map_error(*pair, learned, "full_spectrum") < 0.02


def test_similarity_step_equalizes_spectra_with_only_constant_in_common():
    # The paper's constraint is satisfied by P = diag(1, 0), which would leave both unchanged.
    fitted = torch.tensor([[1, 0.5], [1, 0.9]], dtype=torch.float64).diag_embed()
    similar = compute_similar_operators(fitted, weight=1e9)
    assert compute_spectral_gap(similar) < 1e-6
    expected = torch.tensor([[1, 0.7], [1, 0.7]], dtype=torch.float64).diag_embed()
    torch.testing.assert_close(similar, expected)


def test_similarity_step_preserves_similar_operators():
    fitted = torch.tensor([[[0.9, 0], [0, 0.5]], [[0.9, 5], [0, 0.5]]], dtype=torch.float64)
    torch.testing.assert_close(compute_similar_operators(fitted, weight=100.0), fitted)


def test_trunk_jacobian_equals_autograd():
    points = draw_normal(4, 2, 3)
    weights = draw_normal(2, 5, seed=1)
    network = dk.Neural(1, [6, 5]).adapt(points.flatten(0, 1))
    layers = tuple(network.layers)[:-1]

    def compute_rows(first, second):
        hidden = (network.standardize_points(points) @ first[:-1] + first[-1]).tanh()
        return ((hidden @ second[:-1] + second[-1]).tanh() * weights).sum(dim=(1, 2))

    expected = torch.cat(
        [j.flatten(1) for j in torch.autograd.functional.jacobian(compute_rows, layers)], 1
    )
    torch.testing.assert_close(
        compute_trunk_jacobian(build_trunk(network, layers), points, weights), expected
    )


def test_learn_rejects_different_eigenvalues(pair):
    with pytest.raises(dk.NotConjugateError, match="rates differ"):
        dk.learn(pair[0], simulate_data(VanDerPol(mu=0.8, reverse=True)))


def test_learn_rejects_pin_at_attractor(pair):
    with pytest.raises(dk.PinError, match="vanishes"):
        dk.learn(*pair, pins=(0 * PIN, apply_log_map(0 * PIN)))


def test_learn_rejects_resonance():
    data = simulate_data(Linear([[-1, 0], [0, -2]]))
    with pytest.raises(dk.DeepKoopError, match="not unique"):
        dk.learn(data, data)


def test_learn_rejects_two_attractors():
    data = simulate_data(Duffing(), dt=0.5, bounds=[[-1.5, 1.5], [-1, 1]])
    with pytest.raises(dk.DeepKoopError, match="2 attractors"):
        dk.learn(data, data)


def test_similarity_step_rejects_different_dt(pair):
    resampled = dk.Trajectories(pair[1].runs, dt=0.2)
    with pytest.raises(dk.DeepKoopError, match="needs equal `dt`"):
        dk.learn(pair[0], resampled, method="full_spectrum", similarity=100)
