"""Assessing a result by its type. Each task registers the type that it produces."""

from functools import singledispatch

from deepkoop.exceptions import CheckpointError
from deepkoop.reporting.report import TaskResult
from deepkoop.tasks.context import JobContext


@singledispatch
def assess_result(result: object, context: JobContext, *, horizon: int | None = None) -> TaskResult:
    """Describe a fitted or loaded result, score it on the job's data, and list its figures."""
    raise CheckpointError(
        f"`checkpoint` holds a {type(result).__name__}, which has no score of its own. Fit a "
        "model with it, and evaluate that."
    )
