import math

import numpy as np
import pytest
import torch

import deepkoop as dk

NO_CONTROLS = torch.zeros(1, 0)


def build_network(network, input_shape, output_shape):
    torch.manual_seed(0)
    network.build_layers(input_shape, output_shape)
    return network


def build_operator(operator, latent_dim, control_count=0, step_length=0.1):
    torch.manual_seed(0)
    operator.build_parameters(latent_dim, control_count, step_length)
    return operator.double().requires_grad_(False)


def test_mlp_without_hidden_layers_is_affine():
    network, (a, b) = build_network(dk.MLP([]), (2, 3), (4,)), torch.randn(2, 5, 6)
    torch.testing.assert_close(network((a + b) / 2), (network(a) + network(b)) / 2)


def test_residual_mlp_is_identity_plus_its_layers():
    network, inputs = build_network(dk.ResidualMLP([8]), (1, 3), (3,)), torch.randn(5, 3)
    torch.testing.assert_close(network(inputs) - network.layers(inputs), inputs)


@pytest.mark.parametrize(
    ("dimensions", "shape", "channel_count"),
    [
        (None, (1, 33), 1),
        (1, (2, 3, 20), 6),
        (None, (2, 9, 14), 2),
        (2, (1, 3, 8, 8), 3),
        (2, (2, 10, 7, 3), 6),
    ],
)
def test_convolutional_pair_restores_window_size(dimensions, shape, channel_count):
    encoder = build_network(dk.ConvolutionalEncoder(dimensions, [4, 4]), shape, (3,))
    decoder = build_network(dk.ConvolutionalDecoder(dimensions, [4, 4]), (3,), shape)
    windows = torch.randn(5, shape[0] * shape[1], *shape[2:])
    assert encoder.layers[2].in_channels == channel_count
    assert decoder(encoder(windows)).shape == (5, math.prod(shape))


def test_color_axis_gives_same_result_first_or_last():
    images, latents = torch.randn(4, 2, 3, 8, 6), torch.randn(4, 5)
    shapes = (2, 3, 8, 6), (2, 8, 6, 3)
    first, last = (build_network(dk.ConvolutionalEncoder(), x, (5,)) for x in shapes)
    torch.testing.assert_close(
        first(images.flatten(1, 2)), last(images.movedim(2, -1).flatten(1, 2))
    )
    first, last = (build_network(dk.ConvolutionalDecoder(), (5,), x)(latents) for x in shapes)
    torch.testing.assert_close(first.view(4, *shapes[0]).movedim(2, -1), last.view(4, *shapes[1]))


def test_linear_operator_rollout_solves_forced_recurrence():
    operator = build_operator(dk.LinearOperator(), 1, control_count=1)
    operator.weights.fill_(-5)  # K = 0.5.
    operator.control_weights.fill_(10)  # B = 1.
    controls = torch.tensor([[[1.0], [0.0], [2.0]]]).double()
    rollout = operator.compute_rollout(torch.tensor([[4.0]]).double(), controls)
    np.testing.assert_allclose(rollout.flatten(), [3, 1.5, 2.75])


@pytest.mark.parametrize("scale", [0.01, 1, 1000])
def test_stable_operator_never_grows(scale):
    operator = build_operator(dk.StableOperator(), 6)
    for parameter in operator.parameters():
        parameter.normal_(std=scale)
    assert torch.linalg.matrix_norm(operator.compute_matrix(), ord=2) <= 1 + 1e-9
    operator.damping.zero_()
    np.testing.assert_allclose(torch.linalg.eigvals(operator.compute_matrix()).abs(), 1)


def test_edmd_operator_recovers_affine_map_with_gradient():
    operator = build_operator(dk.EDMDOperator(ridge=1e-14), 3, control_count=2)
    features, controls, weights = (torch.randn(*x).double() for x in ((40, 3), (40, 2), (6, 3)))
    targets = weights[0] + torch.cat([features, controls], dim=1) @ weights[1:]
    fitted = operator.fit_pairs(features, controls, targets)
    torch.testing.assert_close(fitted.compute_matrix(), weights[1:4])
    torch.testing.assert_close(fitted(features, controls), targets)
    torch.testing.assert_close(operator.compute_matrix(), torch.eye(3).double())
    assert torch.autograd.gradcheck(
        lambda x: operator.fit_pairs(x, controls, targets).compute_matrix(),
        features.requires_grad_(),
        fast_mode=True,
    )


def test_state_dependent_operator_applies_eigenvalues_of_each_state():
    operator = build_operator(dk.StateDependentOperator(2, real_count=1, hidden=[]), 5)
    for parameter in operator.parameters():
        parameter.normal_(std=0.3)
    latents = torch.randn(7, 5).double()
    rollout = operator.compute_rollout(latents, torch.zeros(7, 4, 0))
    for actual in rollout.unbind(dim=1):
        values = torch.cat([torch.complex(latents[:, :2], latents[:, 2:4]), latents[:, 4:]], dim=1)
        values = values * operator.compute_exponents(latents).exp()
        latents = torch.cat([values[:, :2].real, values[:, :2].imag, values[:, 2:].real], dim=1)
        torch.testing.assert_close(actual, latents)
    small = 1e-9 * latents
    expected = operator(small, NO_CONTROLS.expand(7, 0))
    torch.testing.assert_close(small @ operator.compute_matrix(), expected, atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    "build_part",
    [
        lambda: dk.MLP(64),
        lambda: dk.MLP([0]),
        lambda: dk.MLP(activation="swish"),
        lambda: dk.ConvolutionalEncoder(3),
        lambda: dk.ConvolutionalEncoder(2).build_layers((1, 30), (2,)),
        lambda: dk.StateDependentOperator(0),
        lambda: dk.EDMDOperator(ridge=0),
    ],
)
def test_part_rejects_invalid_argument(build_part):
    with pytest.raises(dk.ArgumentError):
        build_part()
