"""``track_attractors``: a bifurcation diagram from trajectories with controls."""

import numpy as np
import torch
from torch import Tensor

from deepkoop.api.constant_controls import ControlledSystem
from deepkoop.basins.continuation import ControlPath, link_attractors
from deepkoop.basins.diagram import BifurcationDiagram
from deepkoop.basins.options import BasinOptions
from deepkoop.basins.result import Basins
from deepkoop.basins.saddles import find_unstable_points
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import AccuracyWarning, ArgumentError, DeepKoopError, emit_warning
from deepkoop.models.dictionaries import DictionaryLike
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.devices import Device
from deepkoop.numerics.progress import track_progress
from deepkoop.numerics.tensors import Array, Points, RowFunction, compute_std
from deepkoop.validation import check_integer, check_options

DEFAULT_VALUE_COUNT, MAX_VALUE_COUNT = 21, 1_000


@torch.no_grad()
def track_attractors(
    data: Trajectories,
    *,
    controls: Points | None = None,
    model: KoopmanModel | None = None,
    dictionary: DictionaryLike | None = None,
    delays: int | None = None,
    options: BasinOptions | None = None,
    seed: int = 0,
    device: Device = None,
) -> BifurcationDiagram:
    """Find the attractors at each of several constant controls, and where they bifurcate.

    One model is fitted to all the data, whose controls may be constant or vary in time. Its stable
    fixed points are continued between the values, so a bifurcation's accuracy does not depend on
    their spacing. Bifurcations of cycles are not located.

    Args:
        data: Trajectories with controls.
        controls: (value, control) the points of a path, or (value,) for one control. For one
            control, the default is 21 values over its range in the data.
        model: A fit of these data. By default one is fitted.
        dictionary: As in ``fit``.
        delays: As in ``fit``.
        options: As in ``find_basins``.
        seed: As in ``find_basins``.
        device: As in ``find_basins``.

    Returns:
        The basins at each value, the branches of attractors, and the bifurcations.

    Raises:
        ArgumentError: If the data have no controls, or ``controls`` is not 2 to 1,000 finite rows
            of which each differs from the last.
        DeepKoopError: If no attractor is established at any value.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> values = np.linspace(-1, 1, 30)[:, None]
        >>> system = dk.System({"x": "u - x"}, controls=["u"])
        >>> data = dk.simulate(system, values**2, dt=0.5, steps=10, controls=values)
        >>> dk.track_attractors(data, controls=[0.0, 0.5]).counts
        array([1, 1])
    """
    seed, options = check_integer("seed", seed, minimum=0), check_options(options, BasinOptions)
    system = ControlledSystem.from_data(data, model, dictionary, delays, seed=seed, device=device)
    values = _check_path(system, controls)
    results: list[Basins | None] = []
    causes = [""] * len(values)
    for index, value in enumerate(track_progress(values, "Tracking attractors")):
        try:
            results.append(system.find_basins(value, options, seed, device))
        except ArgumentError:
            raise
        except DeepKoopError as error:
            results.append(None)
            causes[index] = str(error)
    if not (reference := next(filter(None, results), None)):
        raise DeepKoopError(f"No value of `controls` has an established attractor. {causes[0]}")
    if count := results.count(None):
        emit_warning(
            f"No attractor was established at {count} of the {len(values)} values of `controls`, "
            "so their count is -1. That is usual very near a bifurcation; see the result's causes.",
            AccuracyWarning,
        )
    branches, bifurcations = link_attractors(_build_path(system, values, reference), results)
    unstable = tuple(map(_locate_unstable_points, results))
    found = tuple(results), tuple(causes), branches, bifurcations, unstable
    return BifurcationDiagram(values.numpy(), *found, data.names, data.control_names)


def _check_path(system: ControlledSystem, controls: Points | None) -> Tensor:
    if controls is None and len(system.data.control_names) == 1:
        low, high = system.model.control_points.aminmax()
        controls = np.linspace(float(low), float(high), DEFAULT_VALUE_COUNT)
    values = system.check_controls(controls, is_sequence=True)
    if not 2 <= len(values) <= MAX_VALUE_COUNT or not values.diff(dim=0).any(dim=1).all():
        raise ArgumentError(
            f"`controls` must have 2 to {MAX_VALUE_COUNT:,} values, each different from the one "
            f"before it; got {controls!r:.80}. For one value, use find_basins."
        )
    return values


def _build_path(system: ControlledSystem, values: Tensor, reference: Basins) -> ControlPath:
    model, members = system.model, system.model.get_ensemble()

    def build_flow_map(controls: Tensor, member: int | None) -> RowFunction:
        flow_map = model.build_fixed_map(controls)
        flow_map.step = flow_map.step if member is None else members[member]
        return model.embedding.constrain_flow_map(flow_map)

    return ControlPath(
        values,
        compute_std(model.control_points),
        reference.dynamics,
        build_flow_map,
        len(members),
        lambda states, controls: system.contains_states(states, controls, reference.options),
    )


def _locate_unstable_points(basins: Basins | None) -> Array:
    if basins is None:
        return np.empty((0, 0))
    dynamics, no_states = basins.dynamics, basins.support.points[:0]
    points = find_unstable_points(dynamics, basins.support, no_states)
    return dynamics.decode_states(torch.cat([no_states, *(point.states for point in points)]))
