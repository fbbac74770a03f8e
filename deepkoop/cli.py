"""The ``deepkoop`` command."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import TextIOWrapper
from pathlib import Path

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from deepkoop.exceptions import ArgumentError, DeepKoopError
from deepkoop.overrides import quote_override

# A wheel has the configs inside the package, and a checkout has them next to it.
_PACKAGE = Path(__file__).parent
CONFIGS = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def _launch_job(config: DictConfig) -> None:
    from deepkoop.tasks.launch import run_job  # Imported here, so that --help imports no torch.

    _escape_unencodable_output()  # A launcher's worker process does not run main.
    job = HydraConfig.get()
    paths = [x.path for x in job.runtime.config_sources if x.provider == "main"]
    paths = [path for path in paths if Path(path) != CONFIGS]
    # A config directory may hold the modules that its `_target_`s name.
    sys.path += [path for path in paths if path not in sys.path]
    command = shlex.join(["deepkoop", *(f"--config-dir={x}" for x in paths), *job.overrides.task])
    # A sweep continues with its other jobs, and Hydra then raises the error of the failed job.
    with nullcontext() if job.mode == RunMode.MULTIRUN else _exit_on_error():
        run_job(config, Path(job.runtime.cwd), Path(job.runtime.output_dir), command)


def main() -> None:
    """Run the command. Invalid input exits with a one-line message instead of a traceback."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them.
    _escape_unencodable_output()
    with _exit_on_error():
        arguments = get_args_parser().parse_args()
        sys.argv[1:] = [quote_override(x) if x in arguments.overrides else x for x in sys.argv[1:]]
        config_path = CONFIGS
        if arguments.config_dir is not None:
            # Hydra searches `config_path` before --config-dir, so the two directories are swapped.
            if not (config_path := Path(arguments.config_dir).expanduser().absolute()).is_dir():
                raise ArgumentError(f"`--config-dir` must be a directory; got {config_path}.")
            sys.argv.append(f"--config-dir={CONFIGS}")
        hydra.main(str(config_path), "config", version_base="1.3")(_launch_job)()


def _escape_unencodable_output() -> None:
    """Make stdout escape the characters that its encoding lacks, as stderr does."""
    if isinstance(sys.stdout, TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except (DeepKoopError, HydraException, OmegaConfBaseException, OSError) as error:
        sys.exit(f"error: {_format_error(error)}")
    except KeyboardInterrupt:
        sys.exit(130)


def _format_error(error: BaseException) -> str:
    if isinstance(error.__cause__, DeepKoopError) and isinstance(error, HydraException):
        return str(error.__cause__)
    if isinstance(error.__cause__, ImportError) and isinstance(error, HydraException):
        failure = str(error).partition(", set env var")[0]
        return f"{failure}. Check the name, and that its module is installed or on PYTHONPATH."
    if isinstance(error, MissingConfigException) and error.options:
        return f"There is no {error.missing_cfg_file}. Choose from: {', '.join(error.options)}."
    return " ".join(str(error).split("Config search path")[0].split())
