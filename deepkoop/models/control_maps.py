"""Flow maps and operators that take controls, and a flow map at constant controls."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, nn

from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.dictionaries.controlled import ControlDictionary
from deepkoop.models.expansion import FlowMap, build_jackknife_ensemble
from deepkoop.models.operators import KoopmanOperator, LeastSquaresOperator

# Maps (..., state) states and (..., input) inputs to the next states.
StepFunction: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class InputWindow(NamedTuple):
    """The rows of the controls that form the inputs of the step from sample k to k + 1.

    Attributes:
        delays: The number of rows before row k.
        has_feedthrough: Whether row k + 1 is included, as it already affects sample k + 1.
    """

    delays: int = 0
    has_feedthrough: bool = False

    @property
    def row_count(self) -> int:
        return self.delays + 1 + self.has_feedthrough

    def stack_inputs(self, controls: Tensor, first: int) -> Tensor:
        """Map (..., time, control) to the (..., step, input) inputs from sample ``first`` on."""
        steps, start = controls.shape[-2] - 1 - first, first - self.delays
        rows = [controls[..., start + k : start + k + steps, :] for k in range(self.row_count)]
        return torch.cat(rows, dim=-1)


class ControlledFlowMap(nn.Module):
    """Gives the last columns of the next state by an expansion. It shifts any others, the delays.

    Args:
        expansion: A function of the regressors ``[state, inputs]``.
        limits: (2, column) the bounds at which the columns saturate, if any do.
    """

    limits: Tensor | None

    def __init__(self, expansion: FlowMap, limits: Tensor | None) -> None:
        super().__init__()
        self.expansion = expansion
        self.register_buffer("limits", limits)

    @property
    def dictionary(self) -> ControlDictionary:
        return cast(ControlDictionary, self.expansion.dictionary)

    @property
    def weights(self) -> Tensor:
        return self.expansion.weights

    def forward(self, states: Tensor, inputs: Tensor) -> Tensor:
        regressors = torch.cat([states, inputs.expand(*states.shape[:-1], -1)], dim=-1)
        values = self.expansion.forward(regressors)
        if (limits := self.limits) is not None:
            values = values.clamp(limits[0], limits[1])
        if (count := values.shape[-1]) == states.shape[-1]:
            return values
        return torch.cat([states[..., count:], values], dim=-1)

    def replace_weights(self, weights: Tensor) -> "ControlledFlowMap":
        """Return the map with other weights."""
        return ControlledFlowMap(FlowMap(self.dictionary, weights), self.limits)


class FixedControlMap(nn.Module):
    """An autonomous flow map: ``step`` under constant inputs. It answers on its input's device.

    Args:
        step: Maps states and inputs to the next states.
        dictionary: The features of the autonomous model.
        inputs: (input,) the constant inputs.
        offset: (state,) the part of the state of ``step`` that past controls contribute.
    """

    inputs: Tensor
    offset: Tensor

    def __init__(
        self, step: nn.Module, dictionary: Dictionary, inputs: Tensor, offset: Tensor
    ) -> None:
        super().__init__()
        self.step, self.dictionary = step, dictionary
        self.register_buffer("inputs", inputs)
        self.register_buffer("offset", offset)

    def forward(self, states: Tensor) -> Tensor:
        rows = states.to(self.offset.device).reshape(-1, states.shape[-1]) + self.offset
        next_states: Tensor = self.step(rows, self.inputs) - self.offset
        return next_states.reshape(states.shape).to(states.device)


class ControlledOperator(KoopmanOperator):
    """EDMD with control (Korda and Mezic, 2018): ``features @ K + inputs @ input_matrix``.

    Args:
        autonomous: The operator K, which acts alone under zero inputs.
        input_matrix: (input, feature).
    """

    input_matrix: Tensor

    def __init__(self, autonomous: LeastSquaresOperator, input_matrix: Tensor) -> None:
        super().__init__(autonomous.output_matrix)
        self.autonomous = autonomous
        self.register_buffer("input_matrix", input_matrix)

    def compute_matrix(self) -> Tensor:
        return self.autonomous.compute_matrix()

    def forward(self, features: Tensor, controls: Tensor) -> Tensor:
        return self.autonomous.forward(features, controls) + controls @ self.input_matrix


def build_controlled_ensemble(
    flow_map: ControlledFlowMap, fold_flow_maps: FlowMap | None, scale: float
) -> list[ControlledFlowMap]:
    """Return jackknife maps, ``scale`` standard errors from ``flow_map``; none without folds."""
    if fold_flow_maps is None:
        return []
    members = build_jackknife_ensemble(flow_map.expansion, fold_flow_maps, scale)
    return [ControlledFlowMap(member, flow_map.limits) for member in members]


def simulate_inputs(step: StepFunction, states: Tensor, inputs: Tensor) -> Tensor:
    """Map (..., state) and (..., step, input) to the (..., step, state) states that follow."""
    trajectory = [states]
    for values in inputs.unbind(dim=-2):
        trajectory.append(step(trajectory[-1], values))
    return torch.stack(trajectory, dim=-2)[..., 1:, :]
