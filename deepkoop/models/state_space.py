"""A model's lifted linear dynamics, as a ``scipy.signal.StateSpace``."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from deepkoop.exceptions import DeepKoopError
from deepkoop.models.control_maps import InputWindow
from deepkoop.numerics.tensors import RowFunction, build_identity, compute_std, draw_normal

if TYPE_CHECKING:
    from scipy.signal import StateSpace

    from deepkoop.models.model import KoopmanModel

# A function is linear if a matrix reproduces it to this fraction, which allows for float32.
LINEARITY_TOLERANCE, PROBE_COUNT = 1e-4, 64


@torch.no_grad()
def build_state_space(model: "KoopmanModel", window: InputWindow) -> "StateSpace":
    """Return the system whose state is the features, followed by the delayed controls.

    With feedthrough, the state omits the latest controls' share of the features, and D adds it.
    """
    from scipy.signal import StateSpace  # The import takes half a second.

    transition, inputs = _compute_operator_matrices(model, window)
    output = _compute_matrix(
        lambda x: model.embedding.decode_states(model.koopman_operator.read_states(x)),
        model.dictionary(model.support_points[:PROBE_COUNT]),
        "The map from the features to the channels is not linear, as for an angle or a decoder "
        "network",
    )
    size, count = len(transition), len(model.control_names)
    split = count * window.delays
    delayed, current, direct = inputs.tensor_split([split, split + count])
    direct = direct if window.has_feedthrough else torch.zeros_like(current)
    # Its rows are [features, delayed controls, controls], and its columns the next state.
    shift = build_identity(split + count, inputs)[:, count:]
    step = torch.cat([transition, delayed, current + direct @ transition])
    step = torch.cat([step, torch.cat([shift.new_zeros(size, split), shift])], dim=1)
    readout = torch.cat([output, output.new_zeros(split, output.shape[1]), direct @ output])
    (a, b), (c, d) = (x.T.cpu().tensor_split([size + split], dim=1) for x in (step, readout))
    return StateSpace(a.numpy(), b.numpy(), c.numpy(), d.numpy(), dt=model.dt)


def append_controls(
    model: "KoopmanModel", window: InputWindow, features: Tensor, controls: Tensor
) -> Tensor:
    """Return the states of ``build_state_space``, given (point, time, control) histories."""
    if window.has_feedthrough:
        direct = _compute_operator_matrices(model, window)[1][-controls.shape[2] :]
        features = features - controls[:, -1] @ direct
    return torch.cat([features, controls[:, -1 - window.delays : -1].flatten(1)], dim=1)


def _compute_operator_matrices(model: "KoopmanModel", window: InputWindow) -> tuple[Tensor, Tensor]:
    """Return the (feature, feature) and the (input, feature) matrix of the operator."""
    features = model.dictionary(model.support_points[:PROBE_COUNT])
    size, points = features.shape[1], getattr(model, "control_points", features[:, :0])
    inputs = draw_normal(len(features), window.row_count, points.shape[1]).to(features)
    inputs = (inputs * compute_std(points) if points.numel() else inputs).flatten(1)
    matrix = _compute_matrix(
        lambda rows: model.koopman_operator(*rows.tensor_split([size], dim=1)),
        torch.cat([features, inputs], dim=1),
        "The operator is not linear in the features and the controls",
    )
    return matrix[:size], matrix[size:]


def _compute_matrix(function: RowFunction, probes: Tensor, failure: str) -> Tensor:
    """Return the matrix of a linear function. An offset goes to a column of ones, if any."""
    # Unit vectors in the probes' scale keep a float32 function's rounding error small.
    scale = probes.abs().amax(dim=0).clamp(min=torch.finfo(probes.dtype).tiny ** 0.5)
    offset = function(torch.zeros_like(probes[:1]))
    matrix = (function(torch.diag(scale)) - offset) / scale[:, None]
    matrix[(probes == 1).all(dim=0).nonzero()[:1, 0]] += offset
    values = function(probes)
    if not (
        (probes @ matrix - values).norm(dim=0)
        <= LINEARITY_TOLERANCE * values.norm(dim=0) + 1e-12 * values.norm()
    ).all():
        raise DeepKoopError(
            f"{failure}, so the model has no state-space form. Use predict instead."
        )
    return matrix
