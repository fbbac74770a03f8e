import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import deepkoop as dk

POINTS = np.random.default_rng(0).uniform(-1, 1, (200, 2))
CENTERS = POINTS[:7] + 0.1
FEATURES_ONLY = {"constant": False, "state": False}


def adapt_dictionary(dictionary, points=POINTS):
    return dictionary.adapt(torch.from_numpy(points))


@pytest.mark.parametrize("offset", [0, 1e6])
def test_rbf_matches_formula(offset):
    values = dk.RBF(CENTERS + offset, 0.4, **FEATURES_ONLY)(POINTS + offset)
    assert_allclose(values, np.exp(-((cdist(POINTS, CENTERS) / 0.4) ** 2)), atol=1e-8)


def test_thin_plate_matches_formula_and_vanishes_at_centers():
    dictionary, distances = dk.ThinPlate(CENTERS, 1.0, **FEATURES_ONLY), cdist(POINTS, CENTERS)
    assert_allclose(dictionary(POINTS), distances**2 * np.log(distances), atol=1e-12)
    assert_allclose(np.diag(dictionary(CENTERS)), 0, atol=1e-12)


@pytest.mark.parametrize("placement", ["farthest", "kmeans", "grid"])
def test_placement_covers_data(placement):
    centers = adapt_dictionary(dk.RBF(25, placement=placement)).centers
    assert len(centers) == 25
    assert cdist(POINTS, centers).min(axis=1).max() < 0.5


def test_monomials_are_ordered_by_degree():
    assert dk.Monomials(3)([[2, 3]]).tolist() == [[1, 2, 3, 4, 6, 9, 8, 12, 18, 27]]


def test_interactions_limit_states_per_product():
    assert dk.Monomials(3, interactions=1, **FEATURES_ONLY)([[2, 3]]).tolist() == [[4, 9, 8, 27]]
    assert 2 * 3 * 5 not in dk.Monomials(3, interactions=2)([[2, 3, 5]])
    assert dk.Monomials(3, interactions=2).count_columns(3) == dk.Monomials(3).count_columns(3) - 1


def test_polynomials_are_orthogonal_over_bounds():
    nodes, weights = np.polynomial.legendre.leggauss(6)
    grid = np.stack(np.meshgrid(2 + nodes, 5 * nodes), axis=-1).reshape(-1, 2)
    values = dk.Polynomials(4, box=[[1, 3], [-5, 5]], **FEATURES_ONLY)(grid)
    gram = values.T @ (np.outer(weights, weights).reshape(-1, 1) * values)
    assert_allclose(gram, np.diag(np.diag(gram)), atol=1e-12)


def test_fourier_products_average_to_half_gaussian():
    values = adapt_dictionary(dk.Fourier(4000, 0.8, **FEATURES_ONLY))(POINTS[:10])
    gaussian = np.exp(-((cdist(POINTS[:10], POINTS[:10]) / 0.8) ** 2))
    assert_allclose(values @ values.T / 2000, gaussian, atol=0.06)


def test_concatenation_has_constant_and_state_once():
    combined = dk.Monomials(2) + torch.sin + dk.Identity()
    assert_allclose(combined([[2, 3]]), [[1, 2, 3, 4, 6, 9, np.sin(2), np.sin(3)]])


def test_custom_copies_module_to_float64():
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Dropout())
    weight, bias = (value.detach().numpy() for value in module.parameters())
    assert_allclose(dk.Custom(module, **FEATURES_ONLY)(POINTS), POINTS @ weight.T + bias)
    assert module.training
    assert module[0].weight.dtype == torch.float32


@pytest.mark.parametrize(
    "dictionary",
    [dk.RBF(9), dk.ThinPlate(9), dk.Polynomials(3), dk.Fourier(9), dk.Neural(4)],
    ids=repr,
)
def test_dictionary_supports_batch_axes_and_gradients(dictionary):
    ready = adapt_dictionary(dictionary)
    points = torch.from_numpy(POINTS[:6] + 0.01).reshape(2, 3, 2).requires_grad_()
    assert_allclose(ready(points).detach().flatten(0, 1), ready(POINTS[:6] + 0.01))
    assert torch.autograd.gradcheck(ready, points)


@pytest.mark.parametrize(
    "dictionary",
    [dk.Polynomials(6), dk.Monomials(3, **FEATURES_ONLY), dk.Monomials(1), dk.RBF(5, state=False)],
    ids=repr,
)
def test_expansion_equals_lift_times_weights(dictionary):
    dictionary = adapt_dictionary(dictionary)
    points = torch.tensor(POINTS.reshape(2, 5, 20, 2), requires_grad=True)
    weights = torch.tensor(
        np.random.default_rng(1).normal(size=(2, 5, dictionary.count_columns(2), 3))
    )
    results = dictionary.compute_expansion(points, weights), dictionary(points) @ weights
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), points) for result in results))


class AdaptivePowers(dk.Dictionary):
    """Powers from 2 to ``degree`` of the scaled state. ``features`` fails before ``adapt``."""

    def __init__(self, degree, scale=None):
        super().__init__()
        self.degree, self.scale = degree, scale

    @property
    def ready(self):
        return self.scale is not None

    def adapt(self, points, *, seed=0):
        return AdaptivePowers(self.degree, float(points.abs().max()))

    def features(self, points):
        return (points / self.scale) ** torch.arange(2, self.degree + 1)


@pytest.mark.parametrize("ridge", [None, 0.0])
def test_fit_adapts_user_dictionary_before_evaluating_it(ridge):
    states = POINTS[:, :1]
    data = dk.Trajectories(np.stack([states, states**2 / 2], axis=1), dt=1.0)
    model = dk.fit(data, dictionary=AdaptivePowers(2), ridge=ridge)
    assert_allclose(model.predict([[0.8]], steps=1).ravel(), [0.8, 0.32], atol=1e-6)
    with pytest.raises(dk.ArgumentError, match="6,001 features"):
        dk.fit(data, dictionary=AdaptivePowers(6000), ridge=ridge)
