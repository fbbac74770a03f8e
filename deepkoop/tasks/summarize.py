"""``task=summarize``: the metrics of many jobs, in one table and one figure."""

import json
import os
from pathlib import Path
from textwrap import fill
from typing import Any

import pandas as pd
from matplotlib.figure import FigureBase
from omegaconf import OmegaConf

from deepkoop.exceptions import ArgumentError, DataError, DataWarning, emit_warning, format_list
from deepkoop.io.writing import write_table
from deepkoop.reporting.figures import FigureSpec, escape_label
from deepkoop.reporting.report import TaskResult, flatten_dict
from deepkoop.tasks.context import JobContext
from deepkoop.validation import check_choice

# The default metric is the first that has one of these prefixes.
METRIC_PREFIXES = ("error", "accuracy", "defect", "held_out/accuracy", "held_out/error", "rmse/")
HIGHER_IS_BETTER = ("accuracy", "coverage", "mapped", "trusted_modes")


def run_task(context: JobContext, *, sweep: str | None, metric: str | None) -> TaskResult:
    """Tabulate the jobs under the directory ``sweep``, and rank them by ``metric``."""
    root = Path(os.path.expanduser(str(sweep)))  # noqa: PTH111
    paths = [] if sweep is None else sorted(root.glob("**/.hydra"))
    jobs = [path.parent for path in paths if not path.parent.samefile(context.output_directory)]
    if not (finished := [job for job in jobs if (job / "metrics.json").is_file()]):
        raise ArgumentError(f"`task.sweep` must be a directory with a finished job; got {sweep}.")
    if unfinished := [job.name for job in jobs if job not in finished]:
        emit_warning(f"Skipped jobs that did not finish: {format_list(unfinished)}.", DataWarning)
    overrides = pd.DataFrame(map(_read_overrides, finished)).fillna("")
    overrides = overrides.loc[:, overrides.nunique() > 1]
    metrics = pd.DataFrame(map(_read_metrics, finished)).select_dtypes("number")
    metric = check_choice("task.metric", metric or _select_metric(metrics), list(metrics))
    if "rmse/" in metric and "horizon" in metrics and metrics["horizon"].nunique() > 1:
        emit_warning(f"The jobs' {metric} has different horizons. Set `task.horizon`.", DataWarning)

    directories, values = pd.DataFrame({"folder": map(str, finished)}), metrics[metric]
    settings = overrides.map(lambda override: override.partition("=")[2])
    summary_path = context.output_directory / "summary.csv"
    write_table(summary_path, pd.concat([directories, settings, metrics], axis=1))
    # Jobs that differ only in their seed are repetitions of one configuration.
    rows = overrides.drop(columns="seed", errors="ignore").to_numpy()
    labels = [" ".join(filter(None, row)) or "all jobs" for row in rows]
    groups = values.groupby(labels, sort=False)
    table = groups.agg(["median", "min", "max", "count"]).to_string(float_format="{:.4g}".format)
    findings = [_describe_best_job(values, finished), f"{summary_path} lists {len(values)} jobs."]
    findings += [f"{label}: median {metric} {x:.4g}" for label, x in groups.median().items()]

    def draw_metric(figure: FigureBase) -> None:
        axes = figure.subplots()
        axes.scatter(values, [escape_label(fill(label, 45)) for label in labels], alpha=0.7)
        spans_decades = 0 < 100 * values.min() < values.max()
        axes.set(xlabel=escape_label(metric), xscale="log" if spans_decades else "linear")
        axes.margins(y=0.3)

    caption = "One point per job, grouped by the settings that differ between jobs."
    size = (8.0, 1.5 + 0.7 * min(groups.ngroups, 50))
    spec = FigureSpec("summary", f"{escape_label(metric)} of each job", caption, draw_metric, size)
    return TaskResult(findings, {"runs": len(finished), metric: values.median()}, table, [spec])


def _select_metric(metrics: pd.DataFrame) -> str:
    """Return the first metric with one of ``METRIC_PREFIXES``, or else one that varies."""
    preferred = [name for prefix in METRIC_PREFIXES for name in metrics if name.startswith(prefix)]
    return str([*preferred, *metrics.columns[metrics.nunique() > 1], *metrics][0])


def _describe_best_job(values: pd.Series, directories: list[Path]) -> str:
    is_maximized = values.name.endswith(HIGHER_IS_BETTER)
    extreme, index = ("highest", values.idxmax()) if is_maximized else ("lowest", values.idxmin())
    path = next(directories[index].glob("model.ckpt"), directories[index])
    return f"The {extreme} {values.name} is {values[index]:.4g}, of {path}"


def _read_overrides(directory: Path) -> dict[str, str]:
    overrides: Any = OmegaConf.to_container(OmegaConf.load(directory / ".hydra" / "overrides.yaml"))
    return {override.partition("=")[0]: override for override in overrides}


def _read_metrics(directory: Path) -> dict[str, Any]:
    try:
        return flatten_dict(json.loads((directory / "metrics.json").read_text()))
    except ValueError as error:
        raise DataError(f"metrics.json in {directory} is not valid JSON. Remove it.") from error
