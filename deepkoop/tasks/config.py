"""Validating a config before any computation starts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, cast

from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError

from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.devices import resolve_device
from deepkoop.validation import check_boolean, check_integer, check_positive

# An option has the same constraint in every task that takes it.
OPTION_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "ridge": partial(check_positive, allow_zero=True),
    "grid": partial(check_integer, minimum=2),
    **dict.fromkeys(("delays", "rounds"), partial(check_integer, minimum=0)),
    **dict.fromkeys(("batch", "count", "degree", "horizon", "rank", "steps"), check_integer),
    "latent_dim": check_integer,
}
# The settings that may hold a path, or a list of paths.
PATH_SETTINGS = (
    "checkpoint resume data.path target.path task.pins task.others task.sweep task.control_file"
)
DEVICES_HINT = "To train on several devices, give task=train trainer=ddp trainer.devices=2."
# The config groups that only task=train reads.
TRAINING_GROUPS = "encoder decoder operator loss optimizer scheduler trainer callbacks logger"


@dataclass
class JobConfig:
    """The schema of conf/config.yaml. Hydra lets an overlay add any key, even a misspelled one.

    The options within a group are checked against the signature of the function that takes them.
    """

    name: str
    seed: int
    device: Any
    task: dict[str, Any]
    data: dict[str, Any] | None
    target: dict[str, Any] | None
    dictionary: Any
    learn: Any
    resume: str | None
    checkpoint: str | None
    classes: Any
    encoder: Any = None
    decoder: Any = None
    operator: Any = None
    loss: Any = None
    optimizer: Any = None
    scheduler: Any = None
    trainer: Any = None
    callbacks: Any = None
    logger: Any = None


def resolve_config(config: DictConfig) -> dict[str, Any]:
    """Validate a config against ``JobConfig``, and return it as plain values."""
    check_integer("seed", config.seed, minimum=0)
    resolve_device(config.device)
    try:
        OmegaConf.merge(OmegaConf.structured(JobConfig), config)
    except ConfigKeyError as error:
        raise _build_unknown_key_error(str(error.key)) from error
    unused_groups = [group for group in TRAINING_GROUPS.split() if config.get(group)]
    if unused_groups and config.task.get("name") != "train":
        raise ArgumentError(
            f"`{unused_groups[0]}` applies only to task=train; got task={config.task.get('name')}. "
            f"{DEVICES_HINT if 'trainer' in unused_groups else 'Give task=train, or omit it.'}"
        )
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


def resolve_paths(config: dict[str, Any], directory: Path) -> None:
    """Make each relative path in ``config`` absolute, starting from ``directory``."""

    def resolve_path(value: Any) -> Any:
        return str(directory / Path(str(value)).expanduser())

    for setting in PATH_SETTINGS.split():
        group_name, _, key = setting.rpartition(".")
        group = config[group_name] if group_name else config
        value = group.get(key) if group else None
        if isinstance(value, list) and key == "others":
            group[key] = [resolve_path(item) for item in value]
        elif isinstance(value, str | int | float):  # Hydra parses the name 2024 as a number.
            group[key] = resolve_path(value)


def instantiate_task(task_config: dict[str, Any]) -> Callable[..., Any]:
    """Return the ``_target_`` of the user's task config, with its options checked and bound.

    A config without a ``_target_`` runs the shipped task of its ``name``.
    """
    target = task_config.get("_target_", f"deepkoop.tasks.{task_config.get('name')}.run_task")
    function = instantiate({"_target_": target}, _partial_=True)
    options = {k: v for k, v in task_config.items() if k not in ("_target_", "name")}
    check_options("task", options, function)
    for name, value in options.items():
        annotation = signature(function).parameters[name].annotation
        if annotation is bool or (annotation == bool | None and value is not None):
            check_boolean(f"task.{name}", value)
        elif name in OPTION_CHECKS and (value is not None or annotation is int):
            OPTION_CHECKS[name](f"task.{name}", value)
    return partial(function, **options)


def check_options(group: str, keys: Iterable[str], function: Callable[..., object]) -> None:
    """Require each key of a config group to be a parameter of ``function``."""
    if unknown_keys := sorted(set(keys) - set(signature(function).parameters)):
        raise _build_unknown_key_error(f"{group}.{unknown_keys[0]}")


def _build_unknown_key_error(key: str) -> ArgumentError:
    hint = DEVICES_HINT if key.endswith("devices") else "--help lists them."
    return ArgumentError(f"There is no setting {key}. {hint}")
