import numpy as np
import pytest
import torch

import deepkoop as dk
from deepkoop import losses

GENERATOR = np.random.default_rng(0)


def draw_normal(*shape):
    return torch.as_tensor(GENERATOR.normal(size=shape))


def build_rotation(angle, radius=1.0):
    cosine, sine = np.cos(angle), np.sin(angle)
    return radius * torch.tensor([[cosine, sine], [-sine, cosine]])


class FixedOperator(dk.KoopmanOperator):
    def __init__(self, matrix):
        super().__init__()
        self.register_buffer("matrix", matrix)

    def compute_matrix(self):
        return self.matrix


def build_exact_output(matrix, steps=3):
    """Return the output of the identity encoder and the true operator of a linear system."""
    operator, starts = FixedOperator(matrix), draw_normal(50, 2)
    future = operator.compute_rollout(starts, torch.zeros(50, steps, 0))
    states = torch.cat([starts[:, None], future], dim=1)
    output = dk.ModelOutput(states, states, future, future, states, operator)
    return output, dk.TrajectoryBatch.from_observations(states)


def test_mean_squared_error_ignores_masked_entries():
    values = torch.tensor([[[1.0, 3.0], [torch.inf, 0.0]], [[0.0, 2.0], [2.0, 2.0]]])
    mask = torch.tensor([[True, False], [True, True]])
    assert losses.compute_mean_squared_error(values, torch.zeros(()), mask) == pytest.approx(22 / 6)


def test_errors_of_shifted_outputs_are_squared_shifts():
    output, batch = build_exact_output(build_rotation(0.3))
    shifts = torch.tensor([1.0, 2.0, 3.0])[:, None]
    output = output._replace(
        predictions=output.predictions + shifts, reconstructions=output.states + 2
    )
    assert losses.ReconstructionLoss()(output, batch) == pytest.approx(4)
    assert losses.PredictionLoss()(output, batch) == pytest.approx(14 / 3)
    assert losses.PredictionLoss(steps=2)(output, batch) == pytest.approx(5 / 2)
    assert losses.LinearityLoss()(output, batch) == 0


def test_linearity_error_is_one_for_mean_forecast_at_any_scale():
    features = 1e-4 * draw_normal(200, 5, 3) + 7
    predicted = features.mean(dim=(0, 1)).expand_as(features)
    assert losses.compute_linearity_error(predicted, features) == pytest.approx(1)


def test_consistency_error_equals_sum_over_leading_blocks():
    forward, backward = draw_normal(2, 4, 4)
    expected = sum(
        (left[:k] @ right[:, :k] - torch.eye(k)).square().sum() / (2 * k)
        for k in range(1, 5)
        for left, right in ((forward, backward), (backward, forward))
    )
    assert losses.compute_consistency_error(forward, backward) == pytest.approx(float(expected))
    assert losses.compute_consistency_error(forward, forward.inverse()) < 1e-20


def test_consistency_loss_learns_inverse_matrix():
    matrix, loss = build_rotation(0.5, 0.9), losses.ConsistencyLoss()
    output, batch = build_exact_output(matrix)
    loss(output, batch)
    optimizer = torch.optim.LBFGS(loss.parameters(), line_search_fn="strong_wolfe")

    def compute_gradient():
        optimizer.zero_grad()
        (value := loss(output, batch)).backward()
        return value

    optimizer.step(compute_gradient)
    np.testing.assert_allclose(loss.backward_matrix.detach(), matrix.inverse(), atol=1e-4)


def test_vamp_score_is_sum_of_squared_autocorrelations_in_any_basis():
    correlations, features = torch.tensor([0.9, 0.5]), draw_normal(200_000, 2)
    next_features = correlations * features + (1 - correlations**2).sqrt() * draw_normal(200_000, 2)
    mixing = torch.tensor([[1e-3, 50.0], [2e-3, -20.0]], dtype=torch.float64)
    score = losses.compute_vamp_score(features @ mixing + 4, next_features @ mixing + 4)
    assert score == pytest.approx(1 + 0.81 + 0.25, abs=0.01)


def test_vamp_loss_uses_its_lag_and_rejects_short_windows():
    states = draw_normal(500, 2, 1).repeat(1, 2, 1)  # Equal at a lag of 2, and independent at 1.
    output = dk.ModelOutput(states, states, states, states, states)
    batch = dk.TrajectoryBatch.from_observations(states)
    assert losses.VAMPLoss(lag=2)(output, batch) == pytest.approx(-2, abs=1e-4)
    assert losses.VAMPLoss(lag=1)(output, batch) == pytest.approx(-1, abs=0.02)
    with pytest.raises(dk.ArgumentError, match="`horizon` must be at least `lag`=4; got 3"):
        losses.VAMPLoss(lag=4)(output, batch)


def test_edmd_residual_is_unexplained_variance_in_any_basis():
    features = draw_normal(100_000, 2)
    next_features = 0.8 * features + torch.tensor([0.1, 0.3]) * draw_normal(100_000, 2)
    mixing = 1e-2 * draw_normal(2, 2)
    residual = losses.compute_edmd_residual(features @ mixing, next_features @ mixing)
    assert residual == pytest.approx(0.1**2 + 0.3**2, rel=0.02)


def test_joint_loss_vanishes_only_on_invariant_subspace():
    output, batch = build_exact_output(torch.diag(torch.tensor([0.9, 0.5]).double()))
    invariant = output._replace(features=output.states.prod(dim=-1, keepdim=True))
    other = output._replace(features=output.states[..., 1:].mul(3).cos())
    assert losses.JointEDMDLoss()(invariant, batch) < 1e-15
    assert losses.JointEDMDLoss()(other, batch) > 1e-3


def test_weighted_sum_returns_unweighted_terms():
    output, batch = build_exact_output(build_rotation(0.3))
    terms = {name: lambda *_, x=x: torch.tensor(x) for name, x in {"a": 2.0, "b": 5.0}.items()}
    values = losses.WeightedSum(terms, {"b": 0.1}, logarithm=True).compute_terms(output, batch)
    assert values == pytest.approx({"a": 2, "b": 5, "loss": np.log(2.5)})


@pytest.mark.parametrize(
    ("terms", "weights"),
    [
        ({}, None),
        ({"a": 3}, None),
        ({"loss": max}, None),
        ({"a": max}, {"b": 1}),
        ({"a": max}, {"a": -1}),
    ],
)
def test_weighted_sum_rejects_invalid_terms(terms, weights):
    with pytest.raises(dk.ArgumentError, match=r"`terms`|`weights"):
        losses.WeightedSum(terms, weights)
