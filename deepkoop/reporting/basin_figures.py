"""Figures of attractors, their basins, and the active learning of them."""

from functools import partial

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import FigureBase
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import morphological_gradient

from deepkoop.api.atlas import Atlas, Verdict
from deepkoop.basins.metastable import MetastableSets
from deepkoop.basins.result import Basins
from deepkoop.data.trajectories import Trajectories
from deepkoop.numerics.tensors import Array
from deepkoop.reporting import figures, latent_figures
from deepkoop.reporting.figures import COLORS, GREY, FigureSpec, build_figures, label_plane
from deepkoop.reporting.stochastic_figures import build_metastable_figures

# A basin map is labeled on a coarse grid, which is refined by this factor where labels change.
GRID_SIZE, REFINEMENT = 72, 5
OUTSIDE_LABEL = -2
MAX_SCATTER_POINTS = 2_000
# The palette without black, which marks the attractors.
BASIN_COLORS = COLORS[:-1]
FIGURE_SIZE = (7.5, 4.8)


@build_figures.register
def build_basin_figures(
    basins: Basins,
    data: Trajectories | None = None,
    labels: Array | None = None,
    suggestions: Array | None = None,
) -> list[FigureSpec]:
    """Return the basin map and, if they are given, the trajectories colored by their labels."""
    if isinstance(basins, MetastableSets):
        return build_metastable_figures(basins, data)
    if latent_figures.has_latent_view(basins.dynamics.embedding):
        return latent_figures.build_latent_basin_figures(basins, data, labels)
    caption = "States from the data, colored by basin. In this projection, basins may overlap."
    if _is_planar(basins):
        caption = "The basin of each point. Gray is unclassified, and white is outside the data."
    elif len(basins.names) == 1 and not basins.delays:
        caption = "States from the data and their time derivatives, colored by basin."
    draw = partial(_draw_basins, basins=basins, suggestions=suggestions)
    specs = [FigureSpec("basins", "Attractors and their basins", caption, draw, FIGURE_SIZE)]
    if data is not None and labels is not None:
        specs.append(build_trajectory_figure(data, labels, "attractor"))
    return specs


def build_trajectory_figure(data: Trajectories, labels: Array, kind: str) -> FigureSpec:
    """Return the trajectories, colored by their attractor or block."""

    def draw(figure: FigureBase) -> None:
        axes = figure.subplots()
        figures.draw_trajectories(axes, data, [get_label_color(label) for label in labels])
        _draw_legend(axes, labels, kind)

    view = ", in the plane of the first two states" if data.dimension > 2 else ""
    caption = f"The {kind} of each trajectory{view}."
    return FigureSpec("runs", f"Trajectories by {kind}", caption, draw, FIGURE_SIZE)


@build_figures.register
def build_atlas_figures(atlas: Atlas, suggestions: Array | None = None) -> list[FigureSpec]:
    """Return the basins with any suggested initial conditions, and the history of the atlas."""
    if not atlas.verdicts:
        return build_basin_figures(atlas.basins, atlas.data, atlas.basins.labels, suggestions)
    caption = (
        "Left: each initial condition and its verdict. Right: the global operator's number of "
        "eigenvalues within 1e-3 of 1 at each refit, and the trajectories that found a new regime."
    )
    draw = partial(_draw_exploration, atlas=atlas)
    spec = FigureSpec("exploration", "Active learning of basins", caption, draw, (11.0, 5.2))
    return [*build_basin_figures(atlas.basins, suggestions=suggestions), spec]


def get_label_color(label: int) -> str:
    """Return the color of a basin or a block; gray for -1."""
    return GREY if label < 0 else BASIN_COLORS[label % len(BASIN_COLORS)]


def _is_planar(basins: Basins) -> bool:
    return len(basins.names) == 2 and not basins.delays


def _draw_basins(figure: FigureBase, basins: Basins, suggestions: Array | None) -> None:
    axes, dynamics, columns = figure.subplots(), basins.dynamics, _select_columns(basins)

    def project_states(states: torch.Tensor) -> Array:
        """Return two rows of the channels, or of a single channel and its time derivative."""
        values, next_values = map(dynamics.decode_states, (states, dynamics.flow_map(states)))
        return np.vstack([values.T, (next_values - values)[:, 0] / basins.model.dt])[columns]

    if _is_planar(basins):
        labels = _draw_basin_map(axes, basins)
    else:
        states = dynamics.support.points[:: 1 + len(dynamics.support.points) // MAX_SCATTER_POINTS]
        labels, (x, y) = basins.classify_states(states).numpy(), project_states(states)
        axes.scatter(x, y, s=5, c=[get_label_color(k) for k in labels], alpha=0.6, linewidths=0)
    for index, attractor in enumerate(basins.attractors):
        x, y = project_states(attractor.limit_set.states)
        size = 60 if attractor.kind == "point" else 2
        axes.scatter(x, y, s=size, c="k", zorder=3, label="attractor" if index == 0 else None)
        axes.annotate(str(index), (x[0], y[0]), xytext=(6, 6), textcoords="offset points")
    if basins.saddles:
        x, y = project_states(torch.cat([saddle.limit_set.states for saddle in basins.saddles]))
        axes.scatter(x, y, s=50, fc="w", ec="k", marker="D", zorder=3, label="saddle")
    if suggestions is not None:
        x, y = project_states(dynamics.embedding.encode_points(suggestions))
        axes.scatter(x, y, s=150, fc="w", ec="k", marker="*", zorder=4, label="suggestion")
    names = [*basins.names, f"time derivative of {basins.names[0]}"]
    label_plane(axes, [names[column] for column in columns])
    _draw_legend(axes, labels, "basin")


def _draw_basin_map(axes: Axes, basins: Basins) -> Array:
    """Draw the labels of a grid, and return those within the data's support."""
    points = basins.dynamics.decode_states(basins.dynamics.support.points)
    grid = figures.build_plane_grid(points, GRID_SIZE * REFINEMENT)
    labels = np.ma.masked_equal(_classify_grid(basins, grid), OUTSIDE_LABEL)
    x, y, count = grid[..., 0], grid[..., 1], len(basins.attractors)
    colormap = ListedColormap([get_label_color(label) for label in range(-1, count)])
    axes.pcolormesh(x, y, labels, cmap=colormap, clim=(-1.5, count - 0.5), alpha=0.45)
    for label in range(count):
        if 0 < (labels == label).sum() < labels.count():
            axes.contour(x, y, labels == label, levels=[0.5], colors="k", linewidths=0.5)
    return labels.compressed()


def _classify_grid(basins: Basins, grid: Array) -> Array:
    def classify_points(points: Array) -> Array:
        return np.where(basins.covers(points), basins.assign(points), OUTSIDE_LABEL)

    centers = slice(REFINEMENT // 2, None, REFINEMENT)
    coarse = classify_points(grid[centers, centers].reshape(-1, 2)).reshape(GRID_SIZE, GRID_SIZE)
    labels = coarse.repeat(REFINEMENT, axis=0).repeat(REFINEMENT, axis=1)
    if (is_edge := morphological_gradient(labels, size=REFINEMENT + 2) > 0).any():
        labels[is_edge] = classify_points(grid[is_edge])
    return labels


def _select_columns(basins: Basins) -> list[int]:
    """Return the two channels in which the attractors are furthest apart."""
    if len(basins.names) < 3:
        return [0, 1]
    points = np.concatenate([attractor.points for attractor in basins.attractors])
    ranges = np.ptp(points, axis=0) / basins.dynamics.channel_scale.numpy()
    return sorted(np.argsort(-ranges.round(1), kind="stable")[:2].tolist())


def _draw_legend(axes: Axes, labels: Array, kind: str) -> None:
    shown = np.unique(labels)[: 2 * len(BASIN_COLORS)]
    texts = {label: f"{kind} {label}" if label >= 0 else "unclassified" for label in shown}
    patches = [Patch(color=get_label_color(k), alpha=0.6, label=text) for k, text in texts.items()]
    handles = [*patches, *axes.get_legend_handles_labels()[0]]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1))


def _draw_exploration(figure: FigureBase, atlas: Atlas) -> None:
    (left, right), initial_count = figure.subplots(1, 2), len(atlas.data) - len(atlas.verdicts)
    starts, names = np.array([trajectory[0] for trajectory in atlas.data.runs]), atlas.data.names
    if len(names) == 1:
        starts, names = np.column_stack([starts, np.arange(len(starts))]), (*names, "trajectory")
    left.scatter(*starts[:initial_count].T[:2], s=20, color=GREY, label="initial data")
    verdicts = np.array(atlas.verdicts, dtype=str)
    for verdict, marker, color in zip(Verdict, "o^*X", COLORS, strict=False):
        if len(points := starts[initial_count:][verdicts == verdict]):
            size = 140 if verdict is Verdict.NEW_REGIME else 35
            left.scatter(*points.T[:2], s=size, color=color, marker=marker, label=verdict.value)
    label_plane(left, names)
    left.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3)
    trajectory_counts, counts = np.array(atlas.unit_multipliers).T
    right.step(trajectory_counts, counts, "o-", where="post", label="eigenvalues at 1")
    discoveries = initial_count + 1 + np.flatnonzero(verdicts == Verdict.NEW_REGIME)
    right.vlines(discoveries, 0, counts.max() + 1, color=COLORS[2], ls="--", label="new regime")
    right.set(xlabel="trajectories so far", ylabel="count", ylim=(-0.1, counts.max() + 1))
    for axis in (right.xaxis, right.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    right.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2)
