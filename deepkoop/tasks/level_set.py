"""``task=level_set``: an eigenfunction by its Laplace average, and a level set by continuation."""

from typing import Any

import numpy as np

from deepkoop.analytic import Eigenfunction, LevelSet
from deepkoop.analytic.level_sets import level_set
from deepkoop.analytic.linearize import laplace_average
from deepkoop.exceptions import ArgumentError
from deepkoop.matching.rates import format_rate
from deepkoop.reporting.equation_figures import (
    GRID_POINTS,
    build_eigenfunction_figures,
    build_level_set_figures,
)
from deepkoop.reporting.report import TaskResult
from deepkoop.systems import System, simulate
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.dispatch import assess_result
from deepkoop.tasks.equations import get_equations, get_task_options, get_true_system


def run_task(
    context: JobContext, *, through: Any, at: Any, rate: Any, count: int, grid: int
) -> TaskResult:
    """Trace, save and assess. The assessment reads ``grid`` itself, from a checkpoint too."""
    system = get_equations(context)
    if through is None:
        raise ArgumentError("`task.through` must be a point of the level set; got null.")
    curve = level_set(laplace_average(system, at, rate=rate), through, count=count)
    context.save_result(curve)
    return assess_level_set(curve, context)


@assess_result.register
def assess_level_set(
    result: LevelSet | Eigenfunction, context: JobContext, *, horizon: int | None = None
) -> TaskResult:
    """Describe an eigenfunction, and a level set of it if that is the result."""
    g = result.eigenfunction if isinstance(result, LevelSet) else result
    box, subject = get_true_system(context, g.names)[1], f"eigenvalue {format_rate(g.rate)}"
    findings = [f"The eigenfunction of {subject} holds {g.domain}, with residual {g.residual:.2g}."]
    metrics = {"rate": g.rate, "residual": g.residual}
    evidence, figures = repr(g), build_eigenfunction_figures(g, box)
    if isinstance(result, LevelSet):
        shape = f"closes to {result.closure:.2g}" if result.closed else "is an open curve"
        findings.insert(0, f"The level set |g| = {result.level:.10g} {shape}.")
        metrics |= {name: getattr(result, name) for name in ("level", "closure", "deviation")}
        evidence += f"\n{result}"
        grid_size = get_task_options(context).get("grid", GRID_POINTS)
        figures[:0] = build_level_set_figures(result, box, grid_size)
        if isinstance(g.system, System) and g.rate.real < 0:
            data = simulate(g.system, result.points, dt=-1 / g.rate.real, steps=1)
            moduli = np.abs(g.compute_values(np.stack(data.runs)[:, 1]))
            metrics["error"] = error = float(np.abs(moduli * np.e / result.level - 1).max())
            accuracy = f"within {error:.2g} of the predicted level"
            findings.append(f"After one decay time, simulated trajectories from it are {accuracy}.")
    return TaskResult(findings=findings, metrics=metrics, evidence=evidence, figures=figures)
