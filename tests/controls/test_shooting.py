"""The multiple-shooting Jacobians agree with differences of the residuals."""

from dataclasses import replace

import pytest
import torch
from numpy.testing import assert_allclose

import deepkoop as dk
from deepkoop.estimation.controlled.candidates import COUPLINGS, Structure, fit_one_step
from deepkoop.estimation.controlled.free_runs import FreeRuns
from deepkoop.estimation.controlled.recursion import WeightRecursion, build_problem
from deepkoop.estimation.controlled.samples import ControlledSamples, Layout
from deepkoop.models.control_maps import InputWindow
from deepkoop.numerics.devices import CPU
from deepkoop.numerics.tensors import draw_normal


@pytest.mark.parametrize("coupling", COUPLINGS)
def test_normal_equations_give_gradient(filter_record, coupling):
    samples = ControlledSamples.from_trajectories(
        filter_record([0, 1], [1, -0.5], noise=0.1), 5, 0, CPU
    )
    layout, indices = Layout(2, InputWindow(1, True)), samples.select_pairs(2, 100)
    runs, structure = FreeRuns.from_samples(samples, 2), Structure(layout, coupling, 2)
    flow_map = fit_one_step(structure, dk.Monomials(2), indices, runs, 1.0).flow_map
    recursion, mask = WeightRecursion.from_linear_part(flow_map, layout, samples, indices)
    problem = build_problem(samples, layout, 12, 12, 1_000)[0]
    parameters, direction = 1e-3 * draw_normal(2, len(mask))
    shift = 1e-3 * draw_normal(*problem.initial.shape)

    def compute_loss(step):
        moved = replace(problem, initial=problem.initial + step * shift)
        blocks = moved.simulate_blocks(recursion, parameters + step * direction)
        return moved.compute_residuals(blocks).square().sum() / 2

    blocks = problem.simulate_blocks(recursion, parameters)
    initial, shared, _ = problem.build_normal_equations(recursion, parameters, blocks)
    slope = shared.sum(dim=0)[:-1, -1] @ direction + torch.sum(initial[..., -1] * shift.flatten(1))
    assert_allclose(slope, (compute_loss(1e-3) - compute_loss(-1e-3)) / 2e-3, rtol=1e-4)
