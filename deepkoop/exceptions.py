"""Exceptions, and one warning class for each condition."""

import warnings
from collections.abc import Sequence


class DeepKoopError(Exception):
    """The base class of all deepkoop errors. The message names the cause and the fix."""


class ArgumentError(DeepKoopError, ValueError):
    """An argument or a config value violates a constraint."""


class DataError(DeepKoopError, ValueError):
    """The data cannot be used as given."""


class PinError(DeepKoopError, ValueError):
    """The point correspondences (``pins``) do not determine the map."""


class SimulationError(DeepKoopError):
    """A system cannot be integrated from some initial condition."""


class CheckpointError(DeepKoopError):
    """A result cannot be saved or loaded."""


class ContinuumError(DeepKoopError):
    """The data show a continuum of invariant sets, which cannot be counted."""


class NotConjugateError(DeepKoopError):
    """Two data sets do not show one system in different coordinates."""


class TrainingError(DeepKoopError):
    """The loss became non-finite. ``model`` or ``dictionary`` is the best one from before that."""

    model: object = None
    dictionary: object = None


class DeepKoopWarning(UserWarning):
    """The base class of all deepkoop warnings."""


class DataWarning(DeepKoopWarning):
    """Part of the input was skipped, split, reordered or given an inferred role."""


class OutOfDistributionWarning(DeepKoopWarning):
    """Some points lie outside the data or the domain, and are extrapolated or give NaN."""


class InstabilityWarning(DeepKoopWarning):
    """A forecast diverges or overflows."""


class SpuriousGrowthWarning(DeepKoopWarning):
    """The operator has a growing mode that the data do not support."""


class AccuracyWarning(DeepKoopWarning):
    """A result is unvalidated, or its validation shows it to be inaccurate or incomplete."""


def emit_warning(message: str, category: type[DeepKoopWarning] = DeepKoopWarning) -> None:
    """Issue a warning that is attributed to the caller of the calling function."""
    warnings.warn(message, category, stacklevel=3)


def format_list(items: Sequence[object], max_items: int = 8) -> str:
    """Join the first ``max_items`` items for a message, and count the others."""
    text = ", ".join(str(item) for item in items[:max_items])
    return text if len(items) <= max_items else f"{text} and {len(items) - max_items} more"
