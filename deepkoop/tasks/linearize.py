"""``task=linearize``: coordinates in which a system is linear, from its equations or from data."""

from typing import Any

import numpy as np

from deepkoop.analytic import Conjugacy
from deepkoop.analytic.arrays import drop_nan_rows
from deepkoop.analytic.formatting import format_rates
from deepkoop.analytic.inputs import check_system
from deepkoop.analytic.linearize import extract_eigenfunctions, laplace_average, linearize
from deepkoop.analytic.normal_forms import get_linear_modes
from deepkoop.exceptions import AccuracyWarning, DeepKoopError, emit_warning
from deepkoop.numerics.tensors import Array
from deepkoop.reporting.report import TaskResult
from deepkoop.systems import System
from deepkoop.tasks import equations
from deepkoop.tasks.context import JobContext


def run_task(
    context: JobContext, *, at: Any, rate: float | None, from_data: bool, truth: Any
) -> TaskResult:
    """Linearize, save and assess. The assessment reads ``truth`` itself, from a checkpoint too."""
    system = equations.get_equations_or_data(context, from_data)
    simulation = context.simulations.get("data")
    box = simulation.box if simulation and rate is not None else None
    context.save_result(h := linearize(system, at, rate=rate, box=box, seed=context.seed))
    return assess_linearization(h, context)


def assess_linearization(h: Conjugacy, context: JobContext) -> TaskResult:
    """Describe a map to linear coordinates, and score a fitted one against the true equations."""
    task_result = equations.describe_map(h, context, "The map to linear coordinates")
    metrics, findings = task_result.metrics, task_result.findings
    metrics["rates"] = rates = [
        complex(rate) for rate, _ in get_linear_modes(check_system(h.target))
    ]
    findings.insert(1, f"Its eigenvalues are {format_rates(rates)}.")
    system, _ = equations.get_true_system(context, h.source_names)
    if system and not isinstance(h.source, System) and "error" not in metrics:
        try:
            points = equations.draw_test_points(h, context)
            metrics["error"] = error = compute_scaled_error(h, system, points)
            findings.append(f"Up to scale, it is within {error:.2g} of the true eigenfunctions.")
        except DeepKoopError as cause:
            emit_warning(f"There are no true eigenfunctions to compare: {cause}", AccuracyWarning)
    return task_result


def compute_scaled_error(h: Conjugacy, system: System, points: Array) -> float:
    """Return the largest error of an optimally scaled eigenfunction, over the true maximum."""
    center, errors = h.inverse(np.zeros(len(system.names))), []
    for g in extract_eigenfunctions(h):
        reference = laplace_average(system, center, rate=g.rate)
        values = np.column_stack([g.compute_values(points), reference.compute_values(points)])
        fitted, expected = drop_nan_rows(values).T
        scaled = fitted * np.vdot(fitted, expected) / np.vdot(fitted, fitted)
        errors.append(np.abs(scaled - expected).max() / np.abs(expected).max())
    return float(max(errors))
