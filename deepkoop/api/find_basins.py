"""``find_basins``: from trajectories to attractors and their basins."""

import numpy as np
import torch

from deepkoop.api.basin_checks import check_basins
from deepkoop.api.basin_search import BasinSearch
from deepkoop.api.constant_controls import ControlledSystem, involves_controls
from deepkoop.api.stochastic_basins import find_model_basins
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.options import BasinOptions
from deepkoop.basins.result import Basins
from deepkoop.data.trajectories import (
    Trajectories,
    check_compatible,
    check_model_angles,
    check_trajectories,
)
from deepkoop.exceptions import AccuracyWarning, ArgumentError, DeepKoopError, emit_warning
from deepkoop.models.dictionaries import DictionaryLike
from deepkoop.models.dynamics import DiscreteDynamics
from deepkoop.models.stochastic import StochasticModel
from deepkoop.numerics.devices import Device, resolve_device
from deepkoop.numerics.tensors import Points
from deepkoop.validation import check_integer, check_options


@torch.no_grad()
def find_basins(
    data: Trajectories,
    *,
    controls: Points | None = None,
    model: DiscreteDynamics | None = None,
    dictionary: DictionaryLike | None = None,
    delays: int | None = None,
    options: BasinOptions | None = None,
    seed: int = 0,
    device: Device = None,
) -> Basins:
    """Find the attractors that the trajectories reach, and classify their basins of attraction.

    Each trajectory is continued with a flow map until it reaches its omega-limit set, whose
    eigenvalues, Floquet exponents or Lyapunov exponents decide whether it attracts. The
    trajectories must also converge as the flow map forecasts. A steady state that it misses is an
    attractor only if trajectories converge to it from a distance and stay. Under strong process
    noise, the result is ``MetastableSets``, with the rates of transitions between the sets.

    Args:
        data: The trajectories, long or short, without labels.
        controls: For data with controls, the (control,) constant values at which to analyze them.
        model: A fit of these data, or any other ``DiscreteDynamics``. By default one is fitted.
        dictionary: As in ``fit``.
        delays: As in ``fit``.
        options: The thresholds of the analysis.
        seed: Fixes the folds, and the jitter that moves orbits off saddles.
        device: Where to fit, and to evaluate the flow map. The result is on the CPU.

    Returns:
        The attractors, the saddles, each trajectory's label, and a classifier of new points.

    Raises:
        ContinuumError: If the invariant sets are not isolated.
        DeepKoopError: If the trajectories reach no attractor.
        ArgumentError: If ``model`` is invalid, or is given with ``dictionary`` or ``delays``.
        DataError: If the channels or the time step of ``data`` differ from those of ``model``.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> starts = np.linspace(-2, 2, 20)[:, None]
        >>> data = dk.simulate(dk.System({"x": "x - x**3"}), starts, dt=0.1, steps=100)
        >>> [attractor.location.round(2) for attractor in dk.find_basins(data).attractors]
        [array([-1.]), array([1.])]
    """
    check_trajectories(data, allow_controls=True)
    seed, options = check_integer("seed", seed, minimum=0), check_options(options, BasinOptions)
    if involves_controls(data, model, controls):
        system = ControlledSystem.from_data(
            data, model, dictionary, delays, seed=seed, device=device
        )
        return system.find_basins(system.check_controls(controls), options, seed, device)
    if model is None:
        search = BasinSearch(dictionary, delays, options, seed, resolve_device(device))
        basins = search.improve_labels(data, search.fit_basins(data))
    elif dictionary is not None or delays is not None:
        raise ArgumentError("Give either `model`, or `dictionary` and `delays`; got both.")
    else:
        dynamics = ScaledDynamics.from_model(model, data.names, resolve_device(device), options)
        check_compatible(data, dynamics.embedding.names, model.dt)
        check_model_angles(data, dynamics.embedding.angles)
        basins = find_model_basins(data, dynamics, seed)
    if isinstance(basins.model, StochasticModel):
        return basins
    is_selected = model is None and dictionary is None
    basins = check_basins(basins, data, is_selected, seed, resolve_device(device))
    accuracy, unclassified_fraction = basins.accuracy, np.mean(basins.labels < 0)
    # A one-sided binomial test of an error rate above ``max_outlier_fraction``.
    expected = 1 - options.max_outlier_fraction
    standard_error = (expected * (1 - expected) / len(data)) ** 0.5
    if accuracy is not None and accuracy < expected - options.min_z_score * standard_error:
        emit_warning(
            f"The initial condition predicts the attractor of only {accuracy:.0%} of validation "
            "trajectories, so assign is unreliable. Measure more of the state, or give more data.",
            AccuracyWarning,
        )
    unmodeled = [k for k, x in enumerate(basins.attractors) if not x.limit_set.is_modeled]
    if 0 < len(unmodeled) < len(basins.attractors):
        emit_warning(
            f"Trajectories converge to attractors {unmodeled}, where the model repels or has no "
            "fixed point, so those basins are known only near the data. Give more trajectories "
            "that start around them.",
            AccuracyWarning,
        )
    if unclassified_fraction > options.max_outlier_fraction:
        emit_warning(
            f"{unclassified_fraction:.0%} of the trajectories reach none of the attractors found, "
            "so there may be more. Give longer trajectories.",
            AccuracyWarning,
        )
    return basins


def find_isolated_basins(
    data: Trajectories, model: DiscreteDynamics, seed: int, device: Device
) -> Basins | None:
    """Return the basins; None if the trajectories reach no attractor, or a continuum of them."""
    try:
        return find_basins(data, model=model, seed=seed, device=device)
    except DeepKoopError:
        return None
