"""``task=match_equations``: the conjugacy between two systems, from their equations."""

from typing import Any

from deepkoop.analytic.equation_matching import match_equations
from deepkoop.reporting.report import TaskResult
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.equations import describe_map, get_equations
from deepkoop.tasks.match import read_pins


def run_task(
    context: JobContext, *, pins: Any, degree: int | None, at: Any, target_at: Any, truth: Any
) -> TaskResult:
    """Match, save and assess. ``describe_map`` reads ``truth`` itself, from a checkpoint too."""
    source, target = get_equations(context), get_equations(context, "target")
    points = read_pins(pins, context, (source.names, target.names))
    h = match_equations(source, target, pins=points, degree=degree, at=(at, target_at))
    context.save_result(h)
    return describe_map(h, context)
