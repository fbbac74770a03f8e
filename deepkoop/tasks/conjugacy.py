"""What ``task=evaluate`` does with a ``Conjugacy``, which three tasks produce."""

from deepkoop.analytic import Conjugacy
from deepkoop.analytic.normal_forms import is_flow_box
from deepkoop.reporting.report import TaskResult
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.dispatch import assess_result
from deepkoop.tasks.equations import describe_map, get_task_options
from deepkoop.tasks.linearize import assess_linearization
from deepkoop.tasks.rectify import assess_rectification


@assess_result.register
def assess_conjugacy(
    h: Conjugacy, context: JobContext, *, horizon: int | None = None
) -> TaskResult:
    """Assess a loaded map as the task that produces its kind does."""
    if is_flow_box(h.target):
        return assess_rectification(h, context)
    if get_task_options(context).get("name") == "linearize":
        return assess_linearization(h, context)
    return describe_map(h, context)
