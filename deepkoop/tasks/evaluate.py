"""``task=evaluate``: score a checkpoint on new data, and redraw its figures."""

from deepkoop import tasks
from deepkoop.imports import import_submodules
from deepkoop.reporting.report import TaskResult
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.dispatch import assess_result


def run_task(context: JobContext, *, horizon: int | None) -> TaskResult:
    """Assess the checkpoint's result as the task that produced it does."""
    record = context.record
    if not context.has_data("data") and not context.has_data("target"):
        context.simulations |= record.simulations
    if horizon is None:
        horizon = record.settings.get("task", {}).get("horizon")
    import_submodules(tasks)
    return assess_result(record.result, context, horizon=horizon)
