"""Linear combinations of a dictionary's features, and flow maps of that form."""

from typing import Any

import torch
from torch import Tensor, nn

from deepkoop.models.dictionaries import Dictionary
from deepkoop.numerics.tensors import MIN_BLOCK_ROWS, RowFunction, apply_blockwise


class BasisExpansion(nn.Module):
    """Maps (..., state) to ``dictionary(state) @ weights``, and answers on the input's device.

    Leading axes of the (..., feature, output) weights hold several functions, which are evaluated
    on the same leading axes of the input.
    """

    weights: Tensor
    # The weights, their version counter, and the dictionary's function for them.
    _binding: tuple[Tensor, int, RowFunction] | None = None

    def __init__(self, dictionary: Dictionary, weights: Tensor) -> None:
        super().__init__()
        self.dictionary = dictionary
        self.register_buffer("weights", weights)

    def forward(self, states: Tensor) -> Tensor:
        weights = self.weights
        expand, inputs = self._bind_weights(weights, states.shape[-1]), states.to(weights.device)
        is_one_block = weights.ndim > 2 or (inputs.ndim == 2 and inputs.shape[0] <= MIN_BLOCK_ROWS)
        values = expand(inputs) if is_one_block else apply_blockwise(expand, inputs)
        return values.to(states.device)

    def _bind_weights(self, weights: Tensor, dimension: int) -> RowFunction:
        """Return ``dictionary.bind_weights``, which is cached until the weights change."""
        if weights.requires_grad or weights.is_inference() or torch.is_inference_mode_enabled():
            return self.dictionary.bind_weights(weights, dimension)
        binding = self._binding
        if binding is None or binding[0] is not weights or binding[1] != weights._version:
            binding = weights, weights._version, self.dictionary.bind_weights(weights, dimension)
            self._binding = binding
        return binding[2]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_binding"}


class FlowMap(BasisExpansion):
    """The expansion that maps a state to the next one. A rollout re-encodes at every step."""


def build_jackknife_ensemble(
    flow_map: FlowMap, fold_flow_maps: FlowMap, scale: float = 1.0
) -> list[FlowMap]:
    """Return one flow map per fold, which differs from ``flow_map`` by ``scale`` standard errors.

    Fits that each omit one of k folds share most of their data, so their deviations are multiplied
    by sqrt(k - 1).
    """
    deviations = fold_flow_maps.weights[:, 0] - flow_map.weights
    factor = scale * max(1, len(deviations) - 1) ** 0.5
    return [FlowMap(flow_map.dictionary, flow_map.weights + factor * row) for row in deviations]


def simulate_steps(flow_map: RowFunction, states: Tensor, steps: int) -> Tensor:
    """Return (..., state) states after ``steps`` steps of any flow map."""
    for _ in range(steps):
        states = flow_map(states)
    return states


def compute_rollout(flow_map: RowFunction, states: Tensor, steps: int) -> Tensor:
    """Return (..., steps + 1, state) trajectories of any flow map, the initial condition first."""
    trajectory = [states]
    for _ in range(steps):
        trajectory.append(flow_map(trajectory[-1]))
    return torch.stack(trajectory, dim=-2)
