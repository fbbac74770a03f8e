"""The inputs of a task: its config, its data and its output directory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

from hydra.utils import get_class, instantiate
from torch.utils.tensorboard import SummaryWriter

from deepkoop.data.observations import ArrayNames
from deepkoop.data.trajectories import Trajectories, check_trajectories
from deepkoop.exceptions import ArgumentError, format_list
from deepkoop.io.reading import read
from deepkoop.models.dictionaries import Dictionary, as_dictionary
from deepkoop.serialization.records import Record, check_storable, load_record, save
from deepkoop.systems import Simulation
from deepkoop.tasks.config import check_options


@dataclass
class JobContext:
    """One execution of a task. Data have one of two roles, "data" and "target".

    Attributes:
        config: The resolved config, as plain values.
        output_directory: The directory of the job's files.
        summary_writer: The job's TensorBoard writer.
        simulations: The configuration of each simulated role. It is the ground truth, to be used
            only for drawing data and point correspondences, and for scoring.
        learn: A function that trains the dictionary, if the config requests training.
        files: A description of each file that was read.
    """

    config: dict[str, Any]
    output_directory: Path
    summary_writer: SummaryWriter
    simulations: dict[str, Simulation] = field(default_factory=dict)
    learn: Callable[[], Dictionary] | None = None
    files: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for role in ("data", "target"):
            if self.config.get(role) and not self.is_file(role) and not self.is_generated(role):
                check_options(role, self.config[role], Simulation)
                self.simulations[role] = Simulation(**self.instantiate_group(role))

    @property
    def seed(self) -> int:
        """The random seed."""
        return int(self.config["seed"])

    @property
    def fit_keywords(self) -> dict[str, Any]:
        """The keyword arguments that every fitting function takes."""
        return {"seed": self.seed, "device": self.config["device"]}

    @property
    def is_evaluating(self) -> bool:
        """Whether the result was loaded, so that a file's data may be new to it."""
        return bool(self.config["task"]["name"] == "evaluate")

    @cached_property
    def data(self) -> Trajectories:
        """The trajectories of the first system."""
        return self.load_data("data")

    @cached_property
    def target(self) -> Trajectories:
        """The trajectories of the second system."""
        return self.load_data("target")

    @cached_property
    def dictionary(self) -> Dictionary | None:
        """The configured dictionary; None leaves it to model selection."""
        if self.learn:
            return self.learn()
        if not self.config["dictionary"]:
            return None
        check_storable(dictionary := as_dictionary(self.instantiate_group("dictionary")))
        return dictionary

    @cached_property
    def record(self) -> Record:
        """The contents of the configured checkpoint."""
        path, class_names = self.config["checkpoint"], self.config["classes"]
        if path is None:
            raise ArgumentError("This task needs a saved result. Give checkpoint=FILE.")
        try:
            classes = [get_class(name) for name in class_names]
        except (ImportError, TypeError, ValueError) as error:
            hint = "List them as [module.Class], with the module installed or on PYTHONPATH."
            raise ArgumentError(f"Cannot import classes={class_names}. {hint}") from error
        return load_record(str(path), classes=classes)

    def has_data(self, role: str) -> bool:
        """Return whether a role has data. A checkpoint that was fitted to a file stores none."""
        return self.is_file(role) or self.is_generated(role) or role in self.simulations

    def is_file(self, role: str) -> bool:
        """Return whether a role's data are read from a file."""
        return "path" in (self.config.get(role) or {})

    def is_generated(self, role: str) -> bool:
        """Return whether a role's config names a function that returns its trajectories."""
        return "_target_" in (self.config.get(role) or {})

    def load_data(
        self, role: str, names: tuple[str, ...] | None = None, control_names: tuple[str, ...] = ()
    ) -> Trajectories:
        """Simulate or read a role's data. A model's names are the defaults of a file's options."""
        if role in self.simulations:
            return self.simulations[role].draw(self.seed, role)
        options = dict(self.config.get(role) or {})
        if self.is_generated(role):
            return self._generate_data(role)
        if options.get("path") is None:
            hint = f"Give {role}=file {role}.path=FILE, or a system or an experiment from --help."
            raise ArgumentError(f"This task needs {role}. {hint}")
        path = str(options.pop("path"))
        check_options(role, options, read)
        if isinstance(names, ArrayNames):
            options["observation_shape"] = options.get("observation_shape") or names.shape
        else:
            options["states"] = options.get("states") or names
        options["controls"] = options.get("controls") or control_names
        data = read(path, **options)
        states = (
            "" if data.observation_shape[1:] else f", with the states {format_list(data.names)}"
        )
        self.files.append(f"read {path}: {data}{states}")
        print(self.files[-1])
        return data

    def _generate_data(self, role: str) -> Trajectories:
        """Call a role's ``_target_``, with a seed of its own if it takes one."""
        function = instantiate(self.config[role], _convert_="all", _partial_=True)
        parameters = signature(function.func).parameters
        if not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
            check_options(role, function.keywords, function.func)
        if "seed" in parameters:
            function.keywords.setdefault("seed", 2 * self.seed + (role == "target"))
        data: Trajectories = function()
        check_trajectories(data, f"{role}._target_()", allow_controls=True)
        self.files.append(f"{role}: {data}")
        return data

    def instantiate_group(self, group: str) -> Any:
        """Instantiate a group of the user's own config. Never instantiate a checkpoint's."""
        return instantiate(self.config[group], _convert_="all")

    def save_result(self, result: object, name: str = "model.ckpt") -> None:
        """Write a checkpoint that ``task=evaluate`` can score by itself."""
        save(Record(result, self.config, self.simulations), self.output_directory / name)
