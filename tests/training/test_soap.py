import copy

import pytest
import torch

import deepkoop as dk
from deepkoop.training.soap import SOAP


def build_problem():
    """Return a linear regression on rotated inputs, with a condition number of 300."""
    torch.manual_seed(0)
    mixing = torch.logspace(0, -2.5, 8)[:, None] * torch.linalg.qr(torch.randn(8, 8)).Q
    inputs = torch.randn(200, 8) @ mixing
    return torch.nn.Linear(8, 3), inputs, inputs @ torch.randn(8, 3)


def take_steps(optimizer, network, inputs, targets, count):
    for _ in range(count):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(network(inputs), targets)).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.99
    return loss.item()


def test_soap_beats_adam_on_ill_conditioned_regression():
    errors = []
    for optimizer_class in (SOAP, torch.optim.Adam):
        network, *data = build_problem()
        errors.append(
            take_steps(optimizer_class(network.parameters(), lr=0.1), network, *data, 400)
        )
    assert errors[0] < errors[1] / 10


def test_soap_resumes_from_its_state():
    network, *data = build_problem()
    take_steps(optimizer := SOAP(network.parameters(), max_size=4), network, *data, 15)
    other_network = copy.deepcopy(network)
    (other := SOAP(other_network.parameters())).load_state_dict(
        copy.deepcopy(optimizer.state_dict())
    )
    assert take_steps(other, other_network, *data, 10) == take_steps(optimizer, network, *data, 10)


@pytest.mark.parametrize("options", [{"lr": 0}, {"betas": (0.9, 1)}, {"update_interval": 0}])
def test_soap_rejects_invalid_option(options):
    with pytest.raises(dk.ArgumentError):
        SOAP([torch.zeros(1)], **options)


def test_soap_fits_complex_parameter():
    values, target = (
        torch.zeros(3, dtype=torch.cfloat, requires_grad=True),
        torch.tensor([1j, 2, -1j]),
    )
    optimizer = SOAP([values], lr=0.1)
    take_steps(
        optimizer, lambda _: torch.view_as_real(values), None, torch.view_as_real(target), 300
    )
    torch.testing.assert_close(values.detach(), target, atol=0.05, rtol=0)
