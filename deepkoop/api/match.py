"""``match``: the change of coordinates between two systems, from their trajectories."""

import math
from typing import TypeAlias

import numpy as np
import torch

from deepkoop.api.constant_controls import ControlPair, fix_control_pair
from deepkoop.api.find_basins import find_isolated_basins
from deepkoop.api.fit import fit_flow_model
from deepkoop.api.state_reduction import ObservedSystem
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.data.angles import Angles, check_cuts_exist
from deepkoop.data.trajectories import (
    Trajectories,
    check_compatible,
    check_model_angles,
    check_trajectories,
)
from deepkoop.exceptions import (
    AccuracyWarning,
    ArgumentError,
    DataError,
    NotConjugateError,
    PinError,
    emit_warning,
)
from deepkoop.matching.coordinate_map import as_observations
from deepkoop.matching.fitted_map import FittedMap
from deepkoop.matching.fitted_system import FittedSystem, check_full_state
from deepkoop.matching.matcher import Dictionaries, Matcher, check_method
from deepkoop.matching.observation import ObservationModel
from deepkoop.matching.options import DEFAULT_OPTIONS, MatchOptions
from deepkoop.matching.pins import Pins, check_pin_argument
from deepkoop.models.angle_models import detach_angles
from deepkoop.models.dynamics import DiscreteDynamics
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.devices import Device, resolve_device
from deepkoop.numerics.tensors import Points
from deepkoop.validation import check_integer, check_options, check_positive

ModelPair: TypeAlias = tuple[DiscreteDynamics | None, DiscreteDynamics | None]


def match(
    a: Trajectories,
    b: Trajectories,
    *,
    pins: tuple[Points, Points] | None = None,
    models: ModelPair = (None, None),
    controls: ControlPair | None = None,
    dictionary: Dictionaries = None,
    method: str = "principal",
    polish: bool = True,
    rescale_time: bool = False,
    options: MatchOptions | None = None,
    seed: int = 0,
    device: Device = None,
) -> FittedMap:
    """Fit the conjugacy ``h`` with ``h(F_source(x)) = F_target(h(x))``.

    Conjugate systems share their Koopman eigenfunctions, so ``h = phi_target^-1 . phi_source``
    (Bollt, Li, Dietrich and Kevrekidis, 2018). Point correspondences fix their scales.

    Args:
        a: The source's trajectories, through any sensors. A model's embedding finds their state.
        b: The target's trajectories. No sample need correspond to one of the source's.
        pins: Corresponding observations of each system, at least one in each basin. Each side is
            (pin, *shape), or (pin, time, *shape) histories whose last samples correspond, which a
            system with a hidden state needs. With None, the map is one of many conjugacies.
        models: The source's and the target's dynamics. One that is None is fitted to its data.
        controls: The constant values of each system's controls; None for a system without any.
        dictionary: The basis of the eigenfunctions: one dictionary for both systems, or a pair.
            The default is polynomials of the degree with the lowest validation error.
        method: "principal" pairs one eigenfunction for each eigenvalue of each attractor;
            "full_spectrum" pairs all those of a dictionary, as that paper's Theorem 3 does.
        polish: Whether the principal map may be refined by Gauss-Newton steps on its residual.
        rescale_time: Allow one constant ratio between the two time units.
        options: The thresholds for eigenvalues, residuals, pins and the map's domain.
        seed: Fixes the validation trajectories.
        device: Where to fit the models and find their basins. The map is fitted on the CPU.

    Returns:
        The map, with its inverse, its validation residual and its estimated error at each point.

    Raises:
        NotConjugateError: If the data show different systems.
        PinError: If the point correspondences do not determine the map.
        DataError: If the data show no state of up to 12 coordinates or no stable point or cycle, or
            are too uncertain to determine the eigenvalues or the map.
        ArgumentError: If an argument is invalid, or a model has another dimension or time step.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> x = 0.9 ** np.arange(50)
        >>> h = dk.match(dk.Trajectories(x, 1.0), dk.Trajectories(2 * x, 1.0), pins=([1], [2]))
        >>> h([[0.25]]).round(6)
        array([[0.5]])
    """
    check_method(method, dictionary)
    options = check_options(options, MatchOptions)
    a, b, models = fix_control_pair(a, b, models, controls, seed, device)
    matcher = build_matcher(a, b, pins, models, options, rescale_time, seed=seed, device=device)
    h = matcher.fit_map(dictionary, method=method, polish=polish)
    if not h.is_unique:
        emit_warning(
            "Without `pins`, this map is one of many conjugacies: advancing every point along its "
            "trajectory gives another. Give `pins` for the one that links simultaneous states.",
            AccuracyWarning,
        )
    return h


def check_same_dimension(a: Trajectories, b: Trajectories) -> None:
    """Require two sets of trajectories with equally many states."""
    check_trajectories(a, "a")
    check_trajectories(b, "b")
    if a.dimension != b.dimension:
        raise NotConjugateError(
            f"The dimensions differ: the source has {a.dimension} states and the target has "
            f"{b.dimension}. This analysis needs the full state of both; `compare`, and `match` "
            "without a learned dictionary, take any sensors."
        )


def check_models(models: ModelPair, a: Trajectories, b: Trajectories) -> None:
    """Require each of two ``models`` to be None, or to have its data's states and time step."""
    if not isinstance(models, tuple | list) or len(models) != 2:
        raise ArgumentError(f"`models` must be (source_model, target_model); got {models!r:.80}.")
    for index, (model, data) in enumerate(zip(models, (a, b), strict=True)):
        if model is None:
            continue
        name = f"models[{index}]"
        if not isinstance(model, DiscreteDynamics):
            raise ArgumentError(
                f"`{name}` must be None or a dk.DiscreteDynamics with `dt`, `support_points` and "
                f"`advance_states`; got {type(model).__name__}."
            )
        if not math.isclose(check_positive(f"{name}.dt", model.dt), data.dt, rel_tol=1e-3):
            raise ArgumentError(
                f"`{name}.dt` must be its data's {data.dt:.6g}; got {model.dt:.6g}."
            )
        if isinstance(model, KoopmanModel):
            check_compatible(data, model.names, model.dt)
        elif (shape := tuple(np.shape(model.support_points)))[1:] != (data.dimension,):
            expected = f"(point, {data.dimension}), with its data's state dimension"
            raise ArgumentError(f"`{name}.support_points` must be {expected}; got {shape}.")


def build_matcher(
    a: Trajectories,
    b: Trajectories,
    pins: tuple[Points, Points] | None,
    models: ModelPair = (None, None),
    options: MatchOptions = DEFAULT_OPTIONS,
    rescale_time: bool = False,
    *,
    seed: int = 0,
    device: Device = None,
) -> Matcher:
    """Check the arguments of ``match``, and fit both systems."""
    check_trajectories(a, "a")
    check_trajectories(b, "b")
    check_models(models, a, b)
    points = None if pins is None else _check_pins(pins, a, b)
    seed, device = check_integer("seed", seed, minimum=0), resolve_device(device)
    angles = get_model_angles(a, models[0]), get_model_angles(b, models[1])
    (a, source_model), (b, target_model) = map(unwrap_system, (a, b), models)
    first = ObservedSystem.from_trajectories(a, "source", source_model, options, seed, device)
    second = ObservedSystem.from_trajectories(b, "target", target_model, options, seed, device)
    first, second = (
        first.reduce_dimension(second.dimension),
        second.reduce_dimension(first.dimension),
    )
    _check_state_dimensions(first, second)
    (source, source_observation), (target, target_observation) = (
        x.fit_minimal_system() for x in (first, second)
    )
    observations = source_observation, target_observation
    states = Pins(source.pairs.states[:0], target.pairs.states[:0])
    if points is not None:
        states = _encode_pins(points.encode_angles(*angles), observations)
    return Matcher(source, target, states, rescale_time, *angles, *observations)


def _check_pins(pins: object, a: Trajectories, b: Trajectories) -> Pins:
    """Return each side's (pin, time, channel) histories. A sample is a history of length one."""
    sides = []
    for side, data in zip(check_pin_argument(pins), (a, b), strict=True):
        values = as_observations(side, data.names, "pins").detach()
        sides.append(values if values.ndim == 3 else values.reshape(-1, 1, data.dimension))
    return Pins.from_states(*sides)


def _encode_pins(
    histories: Pins, observations: tuple[ObservationModel | None, ObservationModel | None]
) -> Pins:
    """Return the states of the pins. Where no side is encoded, equally long histories are pins."""
    sides, states = (histories.source, histories.target), []
    if not any(observations) and sides[0].shape == sides[1].shape:
        return Pins(*(side.flatten(0, 1) for side in sides))
    for name, side, observation in zip(("source", "target"), sides, observations, strict=True):
        if observation and side.shape[1] <= (delays := observation.embedding.delays):
            raise PinError(
                f"One sample hides part of the {name}'s state, so its `pins` must be (pin, time, "
                f"...) histories of at least {delays + 1} samples; got {side.shape[1]}."
            )
        states.append(
            observation.embedding.encode_points(side, "pins") if observation else side[:, -1]
        )
    return Pins(*states)


def _check_state_dimensions(source: ObservedSystem, target: ObservedSystem) -> None:
    """Require equally many independent states. Only a directly observed state is certain."""
    if source.dimension == target.dimension:
        return
    is_certain = source.is_state_observed and target.is_state_observed
    raise (NotConjugateError if is_certain else DataError)(
        f"The dimensions differ: the source shows {source.dimension} independent states and the "
        f"target {target.dimension}. If sensors or too few trajectories hide a state, add some; "
        "`compare` pairs the eigenvalues that both show."
    )


def get_model_angles(data: Trajectories, model: DiscreteDynamics | None) -> Angles:
    """Return the angles of ``model``, which must include the data's; without one, the data's."""
    if model is None:
        return data.angles
    check_model_angles(
        data, angles := model.embedding.angles if isinstance(model, KoopmanModel) else ()
    )
    return angles


def unwrap_system(
    data: Trajectories, model: DiscreteDynamics | None
) -> tuple[Trajectories, DiscreteDynamics | None]:
    """Return the data and their model with continuous angles, none of which may make full turns."""
    check_cuts_exist(angles := get_model_angles(data, model), data.names, "`match`")
    data.check_cuts(angles)
    model = detach_angles(model) if isinstance(model, KoopmanModel) else model
    return data.encode_angles(angles), model


@torch.no_grad()
def fit_system(
    data: Trajectories,
    name: str = "data",
    model: DiscreteDynamics | None = None,
    options: MatchOptions = DEFAULT_OPTIONS,
    *,
    seed: int = 0,
    device: Device = None,
) -> FittedSystem:
    """Fit the flow map and the basins of data that show the full state."""
    if data.angles:
        raise DataError(
            f"This analysis needs states without angles; got the periods {data.periods}. Unwrap "
            "them, and give periods=False."
        )
    model = fit_flow_model(data, seed=seed, device=device) if model is None else model
    dynamics = ScaledDynamics.from_model(model, data.names)
    check_full_state(dynamics, name, options)
    basins = find_isolated_basins(data, model, seed, device)
    return FittedSystem(data, dynamics, basins, options, seed)
