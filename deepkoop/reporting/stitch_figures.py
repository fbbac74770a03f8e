"""Figures of a stitched operator, compared with a global one."""

from functools import partial

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import FigureBase

from deepkoop.basins.spectral import invariant_sets
from deepkoop.basins.stitched import StitchedModel
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.tensors import Array
from deepkoop.reporting import figures
from deepkoop.reporting.basin_figures import GRID_SIZE, build_basin_figures, get_label_color
from deepkoop.reporting.figures import GREY, FigureSpec, build_figures, label_plane

# Entries below this fraction of the largest are blank, like zeros.
MIN_RELATIVE_ENTRY = 1e-6
MAX_PANELS = 4


@build_figures.register
def build_stitch_figures(
    stitched: StitchedModel, baseline: KoopmanModel | None = None
) -> list[FigureSpec]:
    """Return the figures of a stitched model. ``baseline`` is a global model to compare with."""
    specs = build_basin_figures(stitched.basins) if stitched.basins else []
    caption = "Each block's eigenvalues, the untrusted ones faint. Each invariant set has one at 1."
    draw = partial(_draw_spectrum, stitched=stitched)
    specs.append(FigureSpec("spectrum", "Spectrum of the stitched operator", caption, draw, (7, 5)))
    operators = {"global": baseline.operator} if baseline else {}
    operators["stitched"] = stitched.operator
    caption = "The magnitudes in K, blank below 1e-6 of the largest. The blocks are uncoupled."
    draw = partial(_draw_sparsity, operators=operators)
    specs.append(FigureSpec("sparsity", "Sparsity", caption, draw, (5 * len(operators) + 0.5, 4.5)))
    if len(stitched.names) == 2 and not stitched.delays:
        title, count = "Eigenfunctions of eigenvalue 1", min(len(stitched.blocks), MAX_PANELS)
        caption = "One for each block, zero outside its own set. Blank points have no block."
        draw = partial(_draw_eigenfunctions, stitched=stitched, count=count)
        specs.append(FigureSpec("eigenfunctions", title, caption, draw, (4.5 * count + 0.5, 4.0)))
    return specs


def build_error_figure(squared_errors: dict[str, Array], dt: float, source: str) -> FigureSpec:
    """Return the RMSE against time, given each model's (step,) mean squared errors."""

    def draw(figure: FigureBase) -> None:
        axes = figure.subplots()
        for name, mse in squared_errors.items():
            axes.plot(dt * np.arange(1, len(mse) + 1), np.sqrt(mse).clip(1e-16, 1e16), label=name)
        axes.set(xlabel="forecast time", ylabel="RMSE over all states", yscale="log")
        axes.legend()

    caption = f"For the {source} that have a block. Each initial condition is lifted once."
    return FigureSpec("forecasts", "Errors of linear forecasts", caption, draw)


def _draw_spectrum(figure: FigureBase, stitched: StitchedModel) -> None:
    axes, circle = figure.subplots(), np.exp(1j * np.linspace(0, 2 * np.pi, 200))
    axes.plot(circle.real, circle.imag, color=GREY, linewidth=0.8)
    for index, block in enumerate(stitched.blocks):
        values, is_trusted = block.spectrum.multipliers, block.spectrum.trusted
        label = f"block {index}: {len(block.spectrum.unit_multipliers())} at 1"
        scatter = partial(axes.scatter, s=30, c=get_label_color(index), marker="x+"[index % 2])
        scatter(values[~is_trusted].real, values[~is_trusted].imag, alpha=0.3)
        scatter(values[is_trusted].real, values[is_trusted].imag, label=label)
    axes.set(xlabel="real part", ylabel="imaginary part", aspect="equal")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _draw_sparsity(figure: FigureBase, operators: dict[str, Array]) -> None:
    panels = figure.subplots(1, len(operators), squeeze=False)[0]
    for axes, (name, operator) in zip(panels, operators.items(), strict=True):
        magnitudes, size = np.abs(operator), len(operator)
        norm = LogNorm(floor := MIN_RELATIVE_ENTRY * magnitudes.max(), magnitudes.max())
        image = axes.imshow(np.ma.masked_less(magnitudes, floor), norm=norm, cmap="viridis_r")
        figure.colorbar(image, ax=axes, label="magnitude")
        title = f"{name}: {size} x {size}, {(magnitudes == 0).mean():.0%} zero"
        axes.set(title=title, xlabel="next feature", ylabel="feature")


def _draw_eigenfunctions(figure: FigureBase, stitched: StitchedModel, count: int) -> None:
    supports = [block.decode_states(block.support_points).numpy() for block in stitched.blocks]
    grid = figures.build_plane_grid(np.concatenate(supports), GRID_SIZE)
    labels = stitched.assign(points := grid.reshape(-1, 2))
    for index, axes in enumerate(figure.subplots(1, count, squeeze=False)[0]):
        distance = np.abs(stitched.blocks[index].spectrum.multipliers - 1).min()
        sets = invariant_sets(stitched.blocks[index], tolerance=float(distance) + 1e-12)
        values = np.select([labels < 0, labels == index], [np.nan, sets.indicators(points)[:, 0]])
        mesh = axes.pcolormesh(grid[..., 0], grid[..., 1], values.reshape(grid.shape[:2]))
        figure.colorbar(mesh, ax=axes, label="value")
        axes.set_title(f"block {index}, eigenvalue {sets.multipliers[0].real:.5f}")
        label_plane(axes, stitched.names)
