"""What the tasks that start from equations share: reading the system, and describing a map."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deepkoop.analytic import Conjugacy
from deepkoop.analytic.arrays import find_finite_rows
from deepkoop.analytic.inputs import read_box, read_formulas
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import ArgumentError, format_list
from deepkoop.numerics.tensors import Array
from deepkoop.reporting.conjugacy_figures import build_conjugacy_figures
from deepkoop.reporting.report import TaskResult
from deepkoop.systems import System
from deepkoop.tasks.context import JobContext

TEST_POINT_COUNT = 1_000
MAX_FORMULA_LENGTH = 240  # Longer formulas appear only in the report's evidence.


def get_equations(context: JobContext, role: str = "data") -> System:
    """Return the system that the config gives for ``role``."""
    if not isinstance(system := getattr(context.simulations.get(role), "system", None), System):
        raise ArgumentError(
            f"This task needs the {role}'s equations. Set {role}=equations with "
            f"'{role}.system.equations={{x: v, v: -x - v}}', or an experiment from deepkoop --help."
        )
    return system


def get_equations_or_data(context: JobContext, from_data: bool) -> System | Trajectories:
    """Return the trajectories of a file or, with ``from_data``, of a simulation; else equations."""
    has_only_data = context.is_file("data") or context.is_generated("data")
    return context.data if from_data or has_only_data else get_equations(context)


def get_task_options(context: JobContext) -> dict[str, Any]:
    """Return the options of the task that produced the result, which a checkpoint stores."""
    settings = context.record.settings if context.is_evaluating else context.config
    return dict(settings.get("task", {}))


def get_true_system(
    context: JobContext, names: Sequence[str]
) -> tuple[System | None, Array | None]:
    """Return the simulated system and its bounds, if its states are ``names``."""
    simulation = context.simulations.get("data")
    if simulation and isinstance(simulation.system, System) and simulation.system.names == names:
        return simulation.system, read_box(simulation.box, len(names))
    return None, None


def draw_test_points(h: Conjugacy, context: JobContext) -> Array:
    """Return random points within the simulation's bounds; without any, the map's own samples."""
    if get_true_system(context, h.source_names)[0] is None:
        return h.samples
    return context.simulations["data"].draw_initial_conditions(TEST_POINT_COUNT, context.seed)


def describe_map(h: Conjugacy, context: JobContext, subject: str = "The map") -> TaskResult:
    """Report a map's formulas, domain and residual, and its error against any ``task.truth``."""
    (system, box), test_data = get_true_system(context, h.source_names), "validation trajectories"
    if context.is_evaluating and context.is_file("data"):
        h, test_data = h.tested_on(context.load_data("data", h.source_names)), "the file's data"
    formulas = ", ".join(h.format_formulas())
    form = f"is {formulas}" if 0 < len(formulas) <= MAX_FORMULA_LENGTH else f"comes from {h.method}"
    if h.next_samples is None:
        residual = f"It satisfies Dh F = F_target(h) to {h.defect:.2g} at {len(h.samples)} points."
    else:
        residual = f"Its median conjugacy residual is {h.defect:.2g} of a step on {test_data}."
    findings = [f"{subject} {form}.", f"It holds {h.domain}.", residual]
    metrics: dict[str, Any] = {"defect": h.defect, "closed_form": int(h.expressions is not None)}
    evidence = f"{h}\nfrom {h.source if h.next_samples is None else format_list(h.source_names)}"
    evidence += f"\nto {h.target}" if isinstance(h.target, System) else ""
    images = h.images(points := draw_test_points(h, context))
    if box is not None:
        metrics["mapped"] = find_finite_rows(images).mean()
        findings.append(f"It covers {metrics['mapped']:.1%} of the region within the bounds.")
    if system and (truth := get_task_options(context).get("truth")):
        if not isinstance(truth, list) or len(truth) != len(h.target_names):
            raise ArgumentError(
                f"`task.truth` must list {h.target_names} as formulas; got {truth}."
            )
        expected = read_formulas(system, *truth)(points)
        sizes = np.maximum(np.abs(expected), np.nanmedian(np.abs(expected), axis=0))
        metrics["error"] = error = np.fmax.reduce(np.abs(images - expected) / sizes, axis=None)
        findings.append(f"Its largest relative error against the known map is {error:.2g}.")
    figures = build_conjugacy_figures(h, box)
    return TaskResult(findings=findings, metrics=metrics, evidence=evidence, figures=figures)
