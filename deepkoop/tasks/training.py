"""``learn=...``: train a task's dictionary first, with a log and a checkpoint after each epoch."""

import math
import sys
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from deepkoop import exceptions
from deepkoop.api.fit import fit
from deepkoop.api.match import build_matcher
from deepkoop.exceptions import ArgumentError, CheckpointError, format_list
from deepkoop.matching.matcher import Matcher
from deepkoop.matching.scores import compute_map_error
from deepkoop.models.dictionaries import DictionaryPair, Neural
from deepkoop.numerics.tensors import Array
from deepkoop.reporting.report import TaskResult
from deepkoop.reporting.training_figures import build_training_figure
from deepkoop.serialization.records import Record, load_record, save
from deepkoop.tasks import fit as fit_task
from deepkoop.tasks import match as match_task
from deepkoop.tasks.config import check_options
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.dispatch import assess_result

if TYPE_CHECKING:
    from deepkoop.training.dictionaries.monitor import Progress

CHECKPOINT_NAME = "dictionary.ckpt"
# The tasks that take a dictionary. Only match takes a pair.
DICTIONARY_TASKS = ("fit", "basins", "stitch", "match")
# The arguments of ``learn`` that the job supplies, and a config therefore cannot.
RESERVED_ARGUMENTS = {"data", "target", "pins", "seed", "device", "callback", "resume"}
METRIC_LABELS = {
    "held_out_loss": "validation loss",
    "held_out_one_step_error": "one-step validation error",
    "error": "unrefined map's error",
    "spectral_gap": "gap between the two spectra",
}


@dataclass
class Training:
    """A job's training. It starts when called, so that the task can check its options first.

    Attributes:
        history: Each epoch's metrics, with ``error`` and ``mapped`` if the true map is known.
    """

    context: JobContext
    history: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    _logged_count: int = 0

    @classmethod
    def from_context(cls, context: JobContext) -> "Training | None":
        """Return the configured training, if any, and raise if the task would not use it."""
        config = context.config
        if not config["learn"]:
            if config["resume"] is not None and config["task"]["name"] != "train":
                raise ArgumentError("`resume` needs the original command, including its `learn`.")
            return None
        if not isinstance(config["learn"], dict):
            raise ArgumentError("Select a training method with learn=NAME; --help lists them.")
        if config["task"]["name"] not in DICTIONARY_TASKS or config["dictionary"]:
            raise ArgumentError(
                f"`learn` trains the dictionary of the tasks {format_list(DICTIONARY_TASKS)}. "
                "Select one of them, and give no other dictionary."
            )
        return cls(context)

    def __call__(self) -> Any:
        from deepkoop.api.learn import learn  # Lightning takes seconds to import.

        context, options = self.context, self.context.config["learn"]
        check_options("learn", options, learn)
        if reserved := sorted(RESERVED_ARGUMENTS & options.keys()):
            raise ArgumentError(f"There is no setting learn.{reserved[0]}: the job supplies it.")
        options = options | context.fit_keywords | {"resume": self._load_resume_state()}
        target = context.target if self._pins else None
        pins = None if options.get("method") == "full_spectrum" else self._pins
        try:
            return learn(context.data, target, pins=pins, callback=self._record_epoch, **options)
        except KeyboardInterrupt:
            if (path := context.output_directory / CHECKPOINT_NAME).exists():
                print(f"Interrupted. To continue, add resume={path}", file=sys.stderr)
            raise

    def extend_result(self, task_result: TaskResult) -> None:
        """Add the training's findings, metrics and figure to a task's result."""
        first, best = self.history[0], self.history[self.best_epoch]
        changes = [
            f"the {label} from {first[name]:.2g} to {best[name]:.2g}"
            for name, label in METRIC_LABELS.items()
            if math.isfinite(first.get(name, math.nan) + best.get(name, math.nan))
        ]
        epoch_count = len(self.history) - 1
        summary = f"By its best epoch, {self.best_epoch} of {epoch_count}, training changed"
        task_result.findings.append(f"{summary} {format_list(changes)}.")
        if (gap := best.get("spectral_gap_after_similarity")) is not None:
            task_result.findings.append(f"The similarity step reduces that gap to {gap:.2g}.")
        task_result.metrics |= {f"untrained_{name}": value for name, value in first.items()}
        # The task's own error takes precedence: it is that of the result, which may be refined.
        task_result.metrics |= best | task_result.metrics
        task_result.metrics |= {"rounds": epoch_count, "best_round": self.best_epoch}
        task_result.figures.append(build_training_figure(self.history, self.best_epoch))

    @cached_property
    def _pins(self) -> tuple[Array, Array] | None:
        task = self.context.config["task"]
        return match_task.read_pins(task["pins"], self.context) if task["name"] == "match" else None

    @cached_property
    def _matcher(self) -> Matcher:
        context = self.context
        return build_matcher(context.data, context.target, pins=self._pins, seed=context.seed)

    def _load_resume_state(self) -> Any:
        if (path := self.context.config["resume"]) is None:
            return None
        training = load_record(str(path)).training
        if not {"history", "state"} <= training.keys():
            raise CheckpointError(f"{path} has no training state. Give a job's {CHECKPOINT_NAME}.")
        self.history = training["history"]
        return training["state"]

    def _record_epoch(self, progress: "Progress") -> None:
        context, self.best_epoch = self.context, progress.best_round
        self.history[progress.round :] = [progress.metrics | self._score_map(progress.dictionary)]
        state, names = progress.state, context.data.names
        training = {"state": state, "history": self.history, "pins": self._pins, "names": names}
        record = Record(progress.best, context.config, context.simulations, training)
        save(record, context.output_directory / CHECKPOINT_NAME)
        for epoch in range(self._logged_count, len(self.history)):
            for name, value in self.history[epoch].items():
                context.summary_writer.add_scalar(f"training/{name}", value, epoch)
        self._logged_count = len(self.history)
        context.summary_writer.flush()

    def _score_map(self, dictionary: Neural | DictionaryPair) -> dict[str, float]:
        """Compare an epoch's map with the true one, if known. Training never uses the result."""
        context, task = self.context, self.context.config["task"]
        if self._pins is None or (true_map := match_task.get_true_map(context)) is None:
            return {}
        simulation = context.simulations["data"]
        points = simulation.draw_initial_conditions(match_task.TEST_POINT_COUNT, context.seed)
        try:
            with warnings.catch_warnings(action="ignore", category=exceptions.DeepKoopWarning):
                h = self._matcher.fit_map(
                    dictionary, method=task["method"], polish=False, estimate_errors=False
                )
        except exceptions.DeepKoopError:  # An early epoch's dictionary may give no map at all.
            return {"error": math.nan, "mapped": 0.0}
        images = h.images(points)
        error = compute_map_error(images, true_map(points), relative=task["relative_error"])
        return {"error": error, "mapped": float(np.isfinite(images).all(axis=1).mean())}


@assess_result.register
def assess_dictionary(
    dictionary: Neural | DictionaryPair, context: JobContext, *, horizon: int | None = None
) -> TaskResult:
    """Score a training checkpoint through the model, or the unrefined map, that it gives."""
    training = context.record.training
    if isinstance(dictionary, Neural) and context.has_data("data"):
        data = context.load_data("data", training.get("names"))
        model = fit(data, dictionary=dictionary, seed=context.seed)
        task_result = fit_task.assess_model(model, context, horizon=horizon)
        if context.is_file("data"):
            task_result.findings.append("The operator was fitted to that same file.")
    elif isinstance(dictionary, DictionaryPair) and training.get("pins") is None:
        raise CheckpointError("This pair was saved without `pins`. Match with it and save the map.")
    elif isinstance(dictionary, DictionaryPair) and all(map(context.has_data, ("data", "target"))):
        task_result = _assess_pair(dictionary, context, horizon)
    else:
        target = " target=file target.path=FILE" if training.get("pins") else ""
        finding = f"To score the dictionary, give data=file data.path=FILE{target}."
        task_result = TaskResult([finding], {}, repr(dictionary))
    if training:
        best_epoch = training["state"]["best_round"]
        Training(context, training["history"], best_epoch).extend_result(task_result)
    return task_result


def _assess_pair(pair: DictionaryPair, context: JobContext, horizon: int | None) -> TaskResult:
    pins, method = context.record.training["pins"], context.record.settings["task"]["method"]
    matcher = build_matcher(context.data, context.target, pins=pins, seed=context.seed)
    try:
        h = matcher.fit_map(pair, method=method, polish=False)
    except (exceptions.NotConjugateError, exceptions.PinError, exceptions.DataError) as error:
        if not context.simulations:
            raise
        # An interrupted job leaves a pair that may give no map yet.
        return TaskResult([f"This pair gives no map. {error}"], {}, repr(pair))
    return match_task.assess_fitted_map(h, context, horizon=horizon)
