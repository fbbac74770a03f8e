"""Writing a job's outputs: metrics.json, figures, TensorBoard summaries and report.html."""

import json
import math
import os
from base64 import b64encode
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imsave
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from deepkoop.numerics.tensors import Array
from deepkoop.reporting.figures import FigureSpec, use_figure_style
from deepkoop.reporting.metrics import describe_metric

DOTS_PER_INCH = 110


@dataclass
class TaskResult:
    """The output of a task.

    Attributes:
        findings: A few sentences, the most important first.
        metrics: Numbers, or lists or dicts of them.
        evidence: The result's own summary.
        figures: The figures of the report.
    """

    findings: list[str]
    metrics: dict[str, Any]
    evidence: str = ""
    figures: list[FigureSpec] = field(default_factory=list)


def write_report(
    task_result: TaskResult,
    directory: Path,
    writer: SummaryWriter,
    config: dict[str, Any],
    command: str,
    warning_messages: list[str],
) -> Path:
    """Write a job's outputs into ``directory``, and return the path of report.html."""
    metrics = _convert_to_json(task_result.metrics)
    (directory / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    scalars = {k: v for k, v in flatten_dict(metrics).items() if isinstance(v, int | float)}
    write_hyperparameters(writer, config, scalars)
    figures = [(spec, _render_figure(spec, directory, writer)) for spec in task_result.figures]
    # The report is shared with other people, so its findings use relative paths.
    findings = [line.replace(f"{directory}{os.sep}", "") for line in task_result.findings]
    variables = {"name": config["name"], "command": command, "warning_messages": warning_messages}
    variables |= {"findings": findings, "evidence": task_result.evidence, "figures": figures}
    environment = Environment(loader=PackageLoader("deepkoop.reporting", "."), autoescape=True)
    rows = [(key, value, describe_metric(key)) for key, value in scalars.items()]
    html = environment.get_template("report.html").render(variables, metrics=rows)
    (directory / "report.html").write_text(html, encoding="utf-8")
    return directory / "report.html"


def write_hyperparameters(
    writer: SummaryWriter, config: dict[str, Any], scalars: dict[str, float]
) -> None:
    """Write a job's config and metrics for TensorBoard's HParams, Scalars and Text tabs."""
    leaves = flatten_dict(config)
    settings = {k: v if isinstance(v, int | float) else str(v) for k, v in leaves.items()}
    # add_hparams also writes an experiment summary, which limits the tab to one job's columns.
    # Without one, TensorBoard shows the union of all jobs' settings and metrics.
    _, *session_summaries = hparams(settings, scalars)
    assert writer.file_writer is not None
    for summary in session_summaries:
        writer.file_writer.add_summary(summary)
    for name, value in scalars.items():
        writer.add_scalar(name, value)
    writer.add_text("settings", indent(json.dumps(config, indent=2), "    "))


def render_pixels(spec: FigureSpec) -> Array:
    """Return a figure as a (height, width, 3) array of bytes."""
    with use_figure_style():
        spec.draw_on(figure := Figure(spec.size, DOTS_PER_INCH, layout="constrained"))
        (canvas := FigureCanvasAgg(figure)).draw()
    return np.ascontiguousarray(np.asarray(canvas.buffer_rgba())[..., :3])


def _render_figure(spec: FigureSpec, directory: Path, writer: SummaryWriter) -> str:
    """Render a figure once, for its PNG file and for TensorBoard, and return the file in base64."""
    pixels, path = render_pixels(spec), directory / "figures" / f"{spec.name}.png"
    path.parent.mkdir(exist_ok=True)
    imsave(path, pixels)
    writer.add_image(spec.name, pixels, dataformats="HWC")
    return b64encode(path.read_bytes()).decode()


def _convert_to_json(value: Any) -> Any:
    """Return JSON-compatible values. JSON has no NaN or infinity, so those become None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    value = [value.real, value.imag] if isinstance(value, complex) else value
    if isinstance(value, dict):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flatten_dict(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts into one, with keys such as ``rmse/angle``."""
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        leaves |= flatten_dict(value, f"{name}/") if isinstance(value, dict) else {name: value}
    return leaves
