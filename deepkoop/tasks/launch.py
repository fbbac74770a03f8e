"""Running the configured task, and writing its report."""

import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from torch.utils.tensorboard import SummaryWriter

from deepkoop.exceptions import DeepKoopWarning
from deepkoop.reporting.report import TaskResult, write_report
from deepkoop.tasks.config import instantiate_task, resolve_config, resolve_paths
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.training import Training


def run_job(
    hydra_config: DictConfig, working_directory: Path, output_directory: Path, command: str
) -> None:
    """Run the configured task, and print its findings.

    Args:
        hydra_config: The composed config.
        working_directory: The directory in which the command was started.
        output_directory: The directory of the job's files.
        command: The command line that reproduces the job.
    """
    start_time, config = time.perf_counter(), resolve_config(hydra_config)
    if Path.cwd() != working_directory:  # As with hydra.job.chdir=true.
        resolve_paths(config, working_directory)
    run_task = instantiate_task(config["task"])
    with SummaryWriter(output_directory) as writer, _collect_warnings() as messages:
        context = JobContext(config, output_directory, writer)
        context.learn = training = Training.from_context(context)
        task_result: TaskResult = run_task(context)
        if training:
            training.extend_result(task_result)
        evidence = ["\n".join(context.files), task_result.evidence]
        task_result.evidence = "\n\n".join(filter(None, evidence))
        task_result.metrics["seconds"] = time.perf_counter() - start_time
        path = write_report(task_result, output_directory, writer, config, command, messages)
    print(*task_result.findings, f"report: {path}", sep="\n")


@contextmanager
def _collect_warnings() -> Iterator[list[str]]:
    """Print each distinct ``DeepKoopWarning`` as one line, and collect it for the report."""
    messages: list[str] = []
    show_default = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if not issubclass(category, DeepKoopWarning):
            show_default(message, category, *location)
        elif str(message) not in messages:
            messages.append(str(message))
            print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=DeepKoopWarning):
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield messages
