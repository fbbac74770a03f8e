"""``compare``: how far two systems are from being one system in different coordinates."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from deepkoop.api.constant_controls import ControlPair, fix_control_pair
from deepkoop.api.find_basins import find_basins
from deepkoop.api.fit import fit_flow_model
from deepkoop.api.match import ModelPair, check_models, get_model_angles, unwrap_system
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.data.trajectories import Trajectories, check_trajectories
from deepkoop.exceptions import (
    AccuracyWarning,
    ArgumentError,
    DataError,
    DeepKoopError,
    emit_warning,
)
from deepkoop.matching import invariants
from deepkoop.matching.comparison import Comparison, DistanceMatrix, compare_spectra
from deepkoop.matching.fitted_system import MAX_STATE_DIMENSION, sample_labeled_pairs
from deepkoop.matching.local_spectrum import compute_local_spectra, is_truncated
from deepkoop.matching.operator_spectrum import extract_operator_spectrum
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.polynomial_fits import find_independent_components
from deepkoop.matching.rates import Spectra, format_attractors, has_rates
from deepkoop.matching.statistical_spectra import compute_lyapunov_spectrum, extract_slow_spectrum
from deepkoop.models.dictionaries import Identity
from deepkoop.models.dynamics import DiscreteDynamics
from deepkoop.models.model import KoopmanModel
from deepkoop.models.stochastic import StochasticModel
from deepkoop.numerics.devices import CPU, Device, move_to_device, resolve_device
from deepkoop.numerics.progress import track_progress
from deepkoop.numerics.tensors import as_tensor
from deepkoop.validation import check_integer, check_options

# With more principal components, a model's Jacobian only approximates a field's or a network's.
MAX_GLOBAL_DIMENSION = 6


def compare(
    a: Trajectories,
    b: Trajectories,
    *,
    models: ModelPair = (None, None),
    controls: ControlPair | None = None,
    rescale_time: bool = False,
    options: MatchOptions | None = None,
    seed: int = 0,
    device: Device = None,
) -> Comparison:
    """Compare two systems by their attractors' principal eigenvalues, which a conjugacy preserves.

    The distance is the mean of ``|a - b| / (|a| + |b|)`` over the optimal pairing of eigenvalues.
    A Jordan block or a resonant term that only one system has counts 1. Stochastic systems are
    compared by their slow eigenvalues, and chaotic attractors by their Lyapunov exponents. Equality
    of those is necessary for a conjugacy, but not sufficient.

    Args:
        a: The source's trajectories. If they show only part of the state, delays supply the rest.
        b: The target's trajectories, through any sensors and at any time step.
        models: The source's and the target's dynamics. One that is None is fitted to its data.
        controls: The constant values of each system's controls; None for a system without any.
        rescale_time: Allow one constant ratio between the two time units.
        options: The thresholds that decide which eigenvalues count, and which agree.
        seed: Fixes the validation trajectories.
        device: Where to fit the models and find their basins.

    Returns:
        The distance and the pairing. If a system's attractors cannot be established, the distance
        is NaN, with a warning and a ``cause``.

    Raises:
        DataError: If ``a`` or ``b`` cannot be fitted.
        ArgumentError: If an argument is invalid, or a model has another dimension or time step.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> x = 0.9 ** np.arange(50)
        >>> dk.compare(dk.Trajectories(x, 1.0), dk.Trajectories(2 * x + 1, 1.0)).distance < 1e-6
        True
    """
    a, b, models = fix_control_pair(a, b, models, controls, seed, device)
    check_trajectories(a, "a")
    check_trajectories(b, "b")
    check_models(models, a, b)
    options = check_options(options, MatchOptions)
    source, source_cause = _estimate_spectra(a, "the source", models[0], options, seed, device)
    target, target_cause = _estimate_spectra(b, "the target", models[1], options, seed, device)
    comparison = compare_spectra(source, target, rescale_time, options)
    return replace(comparison, cause=f"{source_cause} {target_cause}".strip() or comparison.cause)


def distance_matrix(
    data_sets: Mapping[str, Trajectories] | Sequence[Trajectories],
    *,
    rescale_time: bool = False,
    options: MatchOptions | None = None,
    seed: int = 0,
    device: Device = None,
) -> DistanceMatrix:
    """Compare every two of several data sets, fitting each only once.

    Args:
        data_sets: At least two sets of trajectories, listed or by name.
        rescale_time: As in ``compare``.
        options: As in ``compare``.
        seed: As in ``compare``.
        device: As in ``compare``.

    Returns:
        The distances of ``compare``, with the names of the data sets.

    Raises:
        DataError: If there are fewer than two data sets, or one cannot be fitted.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> data_sets = [dk.Trajectories(0.9 ** np.arange(50), dt) for dt in (1.0, 3.0)]
        >>> dk.distance_matrix(data_sets).matrix.round(6).tolist()
        [[0.0, 0.5], [0.5, 0.0]]
    """
    if isinstance(data_sets, Sequence):
        data_sets = {f"set {index}": data for index, data in enumerate(data_sets)}
    if not isinstance(data_sets, Mapping) or len(data_sets) < 2:
        raise DataError(f"`data_sets` must list at least two Trajectories; got {data_sets!r:.80}.")
    for name, data in data_sets.items():
        check_trajectories(data, name)
    options = check_options(options, MatchOptions)
    items = track_progress(data_sets.items(), "Fitting data sets")
    estimates = [_estimate_spectra(data, name, None, options, seed, device) for name, data in items]
    spectra, causes = zip(*estimates, strict=True)
    matrix = np.zeros((len(spectra), len(spectra)))
    for row, column in zip(*np.triu_indices(len(spectra)), strict=True):
        comparison = compare_spectra(spectra[row], spectra[column], rescale_time, options)
        matrix[row, column] = matrix[column, row] = comparison.distance
    return DistanceMatrix(tuple(map(str, data_sets)), matrix, tuple(filter(None, causes)))


@torch.no_grad()
def _estimate_spectra(
    data: Trajectories,
    name: str,
    model: DiscreteDynamics | None,
    options: MatchOptions,
    seed: int,
    device: Device,
) -> tuple[Spectra, str]:
    """Return the attractors with their principal eigenvalues, and the cause if there are none."""
    seed, device = check_integer("seed", seed, minimum=0), resolve_device(device)
    if all(angle.cut is not None for angle in get_model_angles(data, model)):
        data, model = unwrap_system(data, model)
    model = fit_flow_model(data, seed=seed, device=device) if model is None else model
    spectra: Spectra = []
    try:
        spectra = _extract_spectra(data, model, options, seed, device)
    except (ArgumentError, DataError):
        raise
    except DeepKoopError as error:
        reason = str(error)
    else:
        if has_rates(spectra):
            return spectra, ""
        reason = (
            f"It shows {format_attractors(spectra)}, and eigenvalues need trajectories that "
            "approach a stable point or a limit cycle from several directions."
        )
    cause = f"Found no principal eigenvalues in {name}, so its distance is NaN. {reason}"
    emit_warning(cause, AccuracyWarning)
    return spectra, cause


def _extract_spectra(
    data: Trajectories, model: DiscreteDynamics, options: MatchOptions, seed: int, device: Device
) -> Spectra:
    """Return the attractors with their principal eigenvalues, or raise why there are none."""
    if isinstance(model, StochasticModel):
        if len((spectrum := extract_slow_spectrum(model, options)).rates):
            return [spectrum]
        raise DeepKoopError(
            "It is stochastic, and the data do not resolve its slowest eigenvalue. Give longer "
            "trajectories, with more transitions."
        )
    is_sparse = False
    if isinstance(model, KoopmanModel):
        model = move_to_device(model, CPU)
        is_linear = isinstance(model.dictionary, Identity)
        # So few trajectories lie on a manifold even if a linear model has no redundant state.
        is_sparse = is_linear and len(data) <= model.embedding.dimension
        if model.embedding.dimension > MAX_STATE_DIMENSION or (is_sparse and model.delays):
            return [extract_operator_spectrum(model, data, options)]
        if not is_linear:
            return _extract_nonlinear_spectra(data, model, options, seed, device)
    return _extract_attractor_spectra(data, model, options, seed, device, is_sparse)


def _extract_nonlinear_spectra(
    data: Trajectories, model: KoopmanModel, options: MatchOptions, seed: int, device: Device
) -> Spectra:
    """Return the model's eigenvalues or, where it truncates a field, those of local models."""

    def compute_global_spectra() -> Spectra:
        reduced = _drop_redundant_coordinates(data, model, options, seed, device)
        return _extract_attractor_spectra(*reduced, options, seed, device, False)

    if not is_truncated(model):
        return compute_global_spectra()
    is_small = model.embedding.dimension <= MAX_GLOBAL_DIMENSION
    if is_small and has_rates(spectra := compute_global_spectra()):
        return spectra
    basins = find_basins(data, model=model, seed=seed, device=device)
    if has_rates(local := compute_local_spectra(data, basins, options)):
        return local
    return spectra if is_small else compute_global_spectra()


def _extract_attractor_spectra(
    data: Trajectories,
    model: DiscreteDynamics,
    options: MatchOptions,
    seed: int,
    device: Device,
    is_sparse: bool,
) -> Spectra:
    basins = find_basins(data, model=model, seed=seed, device=device)
    pairs, labels = sample_labeled_pairs(data, basins.dynamics.embedding, basins, seed)
    return [
        compute_lyapunov_spectrum(attractor, basins.dynamics, options)
        if attractor.kind == "other"
        else invariants.compute_principal_spectrum(
            attractor, pairs, labels == index, basins.dynamics, options, is_sparse
        )
        for index, attractor in enumerate(basins.attractors)
    ]


def _drop_redundant_coordinates(
    data: Trajectories, model: KoopmanModel, options: MatchOptions, seed: int, device: Device
) -> tuple[Trajectories, KoopmanModel]:
    """Refit without coordinates that others determine: each would add a spurious eigenvalue."""
    components = find_independent_components(ScaledDynamics.from_model(model, model.names), options)
    if components.shape[1] == model.embedding.dimension:
        return data, model
    arrays = (as_tensor(array) for array in data.runs if len(array) > model.delays + 1)
    states = [model.embedding.encode_trajectory(array) @ components for array in arrays]
    reduced = Trajectories(states, data.dt, periods=False)
    # The first fit has warned of the data. Here the projection's curvature can resemble noise.
    with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
        return reduced, fit_flow_model(reduced, delays=0, seed=seed, device=device)
