"""Local operators, fitted to trajectories of a global flow map that cover one basin."""

import torch
from torch import Tensor

from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.result import Basins
from deepkoop.data.buffer import SUPPORT_POINT_COUNT
from deepkoop.data.splitting import assign_folds
from deepkoop.estimation.edmd import EDMDModel, fit_edmd, solve_operator
from deepkoop.estimation.regression import get_ridge_grid
from deepkoop.estimation.statistics import SufficientStatistics
from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.dictionaries.radial import Radial
from deepkoop.models.expansion import compute_rollout
from deepkoop.numerics.devices import CPU, move_to_device
from deepkoop.numerics.sampling import select_farthest_points, subsample_by_grid_cell
from deepkoop.numerics.tensors import draw_normal, space_geometrically

# The initial conditions of each basin form this many folds, of which one is the validation set.
STATES_PER_BASIN, FOLD_COUNT = 1_500, 4
# They extend beyond the data's bounds by this fraction of the range, as new ones do.
SAMPLING_MARGIN = 0.05
# Forecasts are validated over this many time scales, within these numbers of steps.
HORIZON_TIME_SCALES, MIN_HORIZON, MAX_HORIZON = 20, 100, 400
# The pairs are spaced geometrically in time, since late ones all lie on the attractor.
PAIRS_PER_TRAJECTORY = 8
# Multiples of a radial dictionary's default width. Dense, noise-free pairs allow wide functions.
WIDTH_FACTORS = (1.0, 1.6, 2.5)
# A model must have no spurious growth within this multiple of the horizon.
STABLE_HORIZON_FACTOR = 10


def sample_basin_states(basins: Basins, seed: int) -> Tensor:
    """Return (point, state) states that cover the basins, also between the data's trajectories."""
    dynamics, count = basins.dynamics, STATES_PER_BASIN * len(basins.attractors)
    candidates, scale = dynamics.support.points, dynamics.scale
    # With delays, only the states on the data's own manifold are feasible histories.
    if not dynamics.embedding.delays:
        states = candidates[select_farthest_points(candidates / scale, count // 4)]
        offsets = draw_normal(16, *states.shape, seed=seed)
        jitter = basins.support.radius / 2 / len(scale) ** 0.5
        jittered = (states + offsets * scale * jitter).flatten(0, 1)
        jittered = dynamics.embedding.constrain_states(jittered)
        is_inside = dynamics.support.is_within_bounds(jittered, SAMPLING_MARGIN)
        is_inside &= basins.support.contains_points(jittered)
        candidates = torch.cat([states, jittered[is_inside]])
    # Two states on each attractor give even a tiny basin both training and validation data.
    anchors = [attractor.limit_set.states[[0, -1]] for attractor in basins.attractors]
    return torch.cat([*anchors, candidates[select_farthest_points(candidates / scale, count)]])


def fit_local_model(
    dynamics: ScaledDynamics, starts: Tensor, dictionary: Dictionary, ridge: float | None, seed: int
) -> EDMDModel:
    """Return the model whose linear forecasts best follow the flow map on validation orbits."""
    dimension, device, dt = starts.shape[1], dynamics.device, dynamics.model.dt
    horizon = min(max(HORIZON_TIME_SCALES * dynamics.time_scale, MIN_HORIZON), MAX_HORIZON)
    orbits = compute_rollout(dynamics.flow_map, starts, horizon)
    orbits = orbits[dynamics.is_within_bounds(orbits).all(dim=1)]
    targets = orbits[is_validation := assign_folds(len(orbits), FOLD_COUNT) == 0]
    times = torch.as_tensor(space_geometrically(horizon, PAIRS_PER_TRAJECTORY) - 1).unique()
    pairs = orbits[:, times].to(device), orbits[:, times + 1].to(device)
    points = subsample_by_grid_cell(pairs[0].flatten(0, 1), SUPPORT_POINT_COUNT)
    ridges, trials = get_ridge_grid(dictionary, dimension, ridge), []
    for variant in _build_variants(move_to_device(dictionary, device), points, seed):
        training, validation = (
            SufficientStatistics.from_pairs(variant, *(x[mask].flatten(0, 1) for x in pairs))
            for mask in (~is_validation, is_validation)
        )
        operator = solve_operator(variant, training, dimension)
        forecasts = operator.forecast_states(variant(targets[:, 0].to(device)), horizon, ridges)
        errors = dynamics.compute_norms(forecasts.cpu() - targets[:, 1:]).square().mean(dim=(1, 2))
        scores = zip(errors.nan_to_num(torch.inf).tolist(), ridges.tolist(), strict=True)
        trials += [(error, value, variant, training + validation) for error, value in scores]
    models, embedding = [], move_to_device(dynamics.embedding, device)
    for _, value, variant, statistics in sorted(trials, key=lambda trial: trial[0]):
        models.append(fit_edmd(variant, statistics, embedding, points, dt, value))
        if not models[-1].has_spurious_growth(STABLE_HORIZON_FACTOR * horizon):
            return move_to_device(models[-1], CPU)
    return move_to_device(models[0], CPU)


def _build_variants(dictionary: Dictionary, points: Tensor, seed: int) -> list[Dictionary]:
    """Adapt a dictionary to ``points``, at several widths if it is radial and has none."""
    adapted = dictionary.adapt(points, seed=seed)
    adapted.count_columns(points.shape[1])
    if not isinstance(dictionary, Radial) or dictionary.width is not None:
        return [adapted]
    width = adapted.get_arguments()["width"]
    return [adapted.replace_arguments(width=factor * width) for factor in WIDTH_FACTORS]
