"""A flow map's weights and the samples, in the form that multiple shooting takes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepkoop.estimation.controlled.samples import ControlledSamples, Layout
from deepkoop.models.control_maps import ControlledFlowMap
from deepkoop.numerics.least_squares import factorize_least_squares
from deepkoop.numerics.newton import DIFFERENCE_STEP
from deepkoop.numerics.shooting import ShootingProblem
from deepkoop.numerics.tensors import (
    apply_blockwise,
    compute_rms,
    compute_std,
    draw_permutation,
    replace_zeros,
)


@dataclass(frozen=True)
class WeightRecursion:
    """A flow map whose weights are ``flow_map.weights + basis @ parameters * gain``.

    Attributes:
        flow_map: The map at zero parameters, which is the center of their prior.
        basis: (feature, direction).
        gain: (column,) the unit of each predicted column.
        scale: (state,) the states' standard deviations.
    """

    flow_map: ControlledFlowMap
    basis: Tensor
    gain: Tensor
    scale: Tensor

    @classmethod
    def from_linear_part(
        cls,
        flow_map: ControlledFlowMap,
        layout: Layout,
        samples: ControlledSamples,
        indices: Tensor,
    ) -> tuple["WeightRecursion", Tensor]:
        """Center the parameters on a map's linear part, in units of the steps after ``indices``.

        Returns:
            The recursion, and a (parameter,) mask of the parameters that each scale one nonlinear
            weight. They come last.
        """
        regressors, dictionary = samples.gather_regressors(layout, indices), flow_map.dictionary
        count, weights = dictionary.count_linear_features(regressors.shape[1]), flow_map.weights
        linear, others = (dictionary(regressors) / len(indices) ** 0.5).tensor_split([count], dim=1)
        whitening = factorize_least_squares(linear).basis
        norms = torch.ones_like(others[0]) if dictionary.bounded else others.norm(dim=0)
        basis = torch.block_diag(whitening, torch.diag(1 / replace_zeros(norms)))
        outputs = samples.gather_rows(indices, 0, 1)[..., : samples.channel_count]
        scale = compute_std(samples.gather_states(layout, indices))
        gain = compute_rms(outputs.diff(dim=1) / samples.scale) * scale[-weights.shape[1] :]
        center = flow_map.replace_weights(torch.cat([weights[:count], 0 * weights[count:]]))
        is_nonlinear = torch.arange(basis.shape[1], device=basis.device) >= whitening.shape[1]
        return cls(center, basis, gain, scale), is_nonlinear.repeat_interleave(len(gain))

    def compute_weights(self, parameters: Tensor) -> Tensor:
        """Map (..., parameter) parameters to (..., feature, column) weights."""
        matrix: Tensor = parameters.unflatten(-1, (-1, len(self.gain)))
        return self.flow_map.weights + self.basis @ matrix * self.gain

    def bind_parameters(self, parameters: Tensor) -> ControlledFlowMap:
        return self.flow_map.replace_weights(self.compute_weights(parameters))

    def compute_jacobians(self, parameters: Tensor, regressors: Tensor) -> tuple[Tensor, Tensor]:
        dictionary, weights = self.flow_map.dictionary, self.compute_weights(parameters)
        features, first = apply_blockwise(dictionary, regressors), int(dictionary.constant)
        values = features @ weights
        by_state = weights[first : first + len(self.scale)].T.repeat(len(values), 1, 1)
        # Forward differences need no differentiable dictionary, and only its own arguments.
        for column in dictionary.columns * dictionary.is_nonlinear:
            if column < len(self.scale):
                shifted, step = regressors.clone(), DIFFERENCE_STEP**1.5 * self.scale[column]
                shifted[:, column] += step
                moved = apply_blockwise(lambda x: dictionary.compute_expansion(x, weights), shifted)
                by_state[..., column] = (moved - values) / step
        gains = torch.diag(self.gain).expand(len(values), -1, -1)
        if (limits := self.flow_map.limits) is not None:
            is_free = ((values > limits[0]) & (values < limits[1]))[..., None]
            by_state, gains = by_state * is_free, gains * is_free
        by_parameter = (features @ self.basis)[:, None, :, None] * gains[:, :, None]
        return by_state, by_parameter.flatten(2)


def build_problem(
    samples: ControlledSamples, layout: Layout, steps: int, stride: int, budget: int
) -> tuple[ShootingProblem, Tensor]:
    """Return windows of about ``budget`` residuals, each within one fold, and their first samples.

    They are drawn from those that start every ``stride`` samples.
    """
    remaining = samples.remaining_steps * (samples.buffer.past_counts >= layout.history)
    is_first = (remaining > 0) & (remaining != remaining.roll(1) - 1)
    positions = torch.arange(len(remaining))
    offsets = positions - (positions * is_first).cummax(0).values
    starts = positions[(offsets % stride == 0) & (is_first | (remaining >= steps / 4))]
    order = draw_permutation(len(starts), seed=samples.seed)
    # Taking the folds in turn leaves none of them empty.
    folds = torch.nn.functional.one_hot(samples.folds[starts[order]])
    order = order[(folds.cumsum(0) * folds).sum(dim=1).argsort(stable=True)]
    count = max(budget // (steps * samples.channel_count), samples.fold_count)
    starts = starts[order[:count]].sort().values
    lags = layout.delays if layout.encoder is None else 0
    targets = samples.gather_rows(starts, lags, steps)[..., : samples.channel_count]
    is_valid = torch.arange(-lags, steps + 1) <= remaining[starts, None]
    problem = ShootingProblem(
        initial=samples.gather_states(layout, starts).unflatten(1, (lags + 1, -1)),
        inputs=samples.gather_inputs(layout, starts, steps),
        targets=targets,
        weights=is_valid[..., None].to(targets) / samples.scale,
        folds=samples.folds[starts],
    )
    return problem, starts
