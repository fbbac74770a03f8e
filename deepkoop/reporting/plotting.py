"""``plot``: all figures of a result, as one pyplot figure."""

from matplotlib import pyplot
from matplotlib.figure import Figure

from deepkoop import reporting
from deepkoop.imports import import_submodules
from deepkoop.reporting.figures import build_figures, use_figure_style


def plot(result: object) -> Figure:
    """Draw data or a result.

    Args:
        result: Trajectories, a model, or the result of an analysis.

    Returns:
        The pyplot figure.

    Raises:
        ArgumentError: If the type of ``result`` has no figures.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> figure = dk.plot(dk.Trajectories(0.9 ** np.arange(50), dt=0.1))
    """
    import_submodules(reporting)
    specs = build_figures(result)
    widths, heights = zip(*(spec.size for spec in specs), strict=True)
    with use_figure_style():
        figure = pyplot.figure(figsize=(max(widths), sum(heights)), layout="constrained")
        rows = figure.subfigures(len(specs), height_ratios=heights, squeeze=False)[:, 0]
        for spec, row in zip(specs, rows, strict=True):
            spec.draw_on(row)
    return figure
