"""``task=rectify``: coordinates in which the flow is (1, 0, ..., 0)."""

from typing import Any

import numpy as np

from deepkoop.analytic import Conjugacy
from deepkoop.analytic.arrays import drop_nan_rows
from deepkoop.analytic.equilibria import find_limit_point
from deepkoop.analytic.fitted import compose
from deepkoop.analytic.inputs import check_system
from deepkoop.analytic.linearize import linearize
from deepkoop.analytic.one_state import integrating_factor
from deepkoop.analytic.rectify import rectify, reparametrize_conserved
from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.tensors import Array
from deepkoop.reporting.conjugacy_figures import build_grid_figure, build_trajectories_figure
from deepkoop.reporting.equation_figures import build_eigenfunction_figures, choose_bounds
from deepkoop.reporting.report import TaskResult
from deepkoop.systems import System
from deepkoop.tasks import equations
from deepkoop.tasks.context import JobContext


def run_task(
    context: JobContext,
    *,
    at: Any,
    method: str,
    q: str | None,
    equilibrium: Any,
    from_data: bool,
    truth: Any,
    both_routes: bool,
    other_q: str | None,
) -> TaskResult:
    """Rectify, save and assess. The assessment reads the last three, from a checkpoint too."""
    system = equations.get_equations_or_data(context, from_data)
    if both_routes and (at is None or not isinstance(system, System)):
        raise ArgumentError("`task.both_routes` needs equations and a point. Set task.at=[...].")
    if other_q and not both_routes:
        raise ArgumentError(f"task.other_q={other_q} needs task.both_routes=true.")
    h = rectify(system, at, method=method, q=q, equilibrium=equilibrium, seed=context.seed)
    context.save_result(h)
    return assess_rectification(h, context)


def assess_rectification(h: Conjugacy, context: JobContext) -> TaskResult:
    """Describe a rectifying map, and score it against the true equations."""
    task_result = equations.describe_map(h, context, "The rectifying map")
    system, box = equations.get_true_system(context, h.source_names)
    if system is None or box is None:
        return task_result
    points = equations.draw_test_points(h, context)
    task_result.metrics["field_error"] = error = compute_field_error(h, system, points)
    task_result.metrics.setdefault("error", error)
    measure = f"{'largest' if h.next_samples is None else 'median'} error of Dh F = (1, 0, ...)"
    task_result.findings.append(f"At test points, the {measure} is {error:.2g}.")
    if len(system.names) == 1:
        g = integrating_factor(system, 1, box=box)
        task_result.figures[:0] = build_eigenfunction_figures(g, box)
    elif (options := equations.get_task_options(context)).get("both_routes"):
        _compare_routes(system, box, points, options, task_result)
    return task_result


def compute_field_error(h: Conjugacy, system: System, points: Array) -> float:
    """Return the largest error of ``Dh F = (1, 0, ..., 0)``; for a fitted map, the median."""
    pushforward = drop_nan_rows(np.einsum("pij,pj->pi", h.jacobian(points), system.field(points)))
    if not len(errors := np.abs(pushforward - np.eye(len(system.names))[0]).max(axis=1)):
        return np.nan
    return float(errors.max() if h.next_samples is None else np.median(errors))


def _compare_routes(
    system: System, box: Array, points: Array, options: dict[str, Any], task_result: TaskResult
) -> None:
    """Rectify by characteristics, and through the linear system (Bollt et al., Example 4)."""
    at, q = options["at"], options["other_q"]
    center = options["equilibrium"] or find_limit_point(system, np.array(at, dtype=float)) or at
    linear = linearize(system, center)
    rectifier = rectify(check_system(linear.target), linear(at))
    composed, direct = compose(linear, rectifier), rectify(system, at, method="characteristics")
    points = points[composed.covers(points)]
    errors = [compute_field_error(h, system, points) for h in (composed, direct)]
    task_result.metrics["routes"] = {"composed": errors[0], "direct": errors[1]}
    summary = f"{errors[0]:.2g} through the linear system, and {errors[1]:.2g} by characteristics"
    task_result.findings.append(f"The error is {summary}.")
    maps = {"linear": linear, "rectified through the linear system": composed}
    maps["rectified directly"] = direct
    specs = [build_trajectories_figure(maps, box, "routes", "Two ways to rectify")]
    if q:
        maps = {"q = y": rectifier, f"q = {q}": reparametrize_conserved(rectifier, q)}
        bounds = choose_bounds(linear.images(points))
        title = "The linear system, rectified with two choices of q"
        specs.append(build_grid_figure(maps, bounds, "free_function", title))
    task_result.figures[:0] = specs
