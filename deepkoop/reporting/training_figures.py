"""Learning curves."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import FigureBase

from deepkoop.reporting.figures import GREY, FigureSpec, escape_label

# Each panel's title, and the label of each metric that it shows.
PANELS = {
    "loss": {"loss": "training", "held_out_loss": "validation"},
    "error": {
        "held_out_error": "validation",
        "held_out_one_step_error": "validation, one step",
        "error": "against the true map",
    },
    "gap between the two spectra": {
        "spectral_gap": "least squares",
        "spectral_gap_after_similarity": "after the similarity step",
    },
}


def build_training_figure(history: Sequence[Mapping[str, float]], best_epoch: int) -> FigureSpec:
    """Plot each epoch's metrics, and mark ``best_epoch``."""
    titles = [title for title, labels in PANELS.items() if labels.keys() & history[0].keys()]

    def draw(figure: FigureBase) -> None:
        for axes, title in zip(figure.subplots(1, len(titles)), titles, strict=True):
            labels = {name: label for name, label in PANELS[title].items() if name in history[0]}
            values = np.array([[metrics[name] for name in labels] for metrics in history])
            axes.legend(axes.plot(values, marker="."), labels.values())
            axes.axvline(best_epoch, color=GREY, linestyle=":")
            # The forecast loss is already a logarithm.
            axes.set(title=title, xlabel="epoch", yscale="linear" if (values <= 0).any() else "log")
            axes.locator_params(axis="x", integer=True)

    caption = "Epoch 0 is the untrained network. The dotted line marks the selected epoch."
    return FigureSpec("training", "Learning curves", caption, draw, (4.2 * len(titles), 4.0))


def build_loss_figure(history: Sequence[Mapping[str, float]], best_epoch: float) -> FigureSpec:
    """Plot the training and the validation values of the loss and of each of its terms."""
    terms = sorted((x[4:] for x in history[0] if x.startswith("val/")), key=lambda x: x != "loss")
    epochs = [metrics["epoch"] for metrics in history]

    def draw(figure: FigureBase) -> None:
        for axes, term in zip(figure.subplots(1, len(terms), squeeze=False)[0], terms, strict=True):
            names = f"train/{term}", f"val/{term}"
            values = np.array([[metrics.get(x, np.nan) for x in names] for metrics in history])
            axes.legend(axes.plot(epochs, values, marker="."), ["training", "validation"])
            axes.axvline(best_epoch, color=GREY, linestyle=":")
            scale = "linear" if (values <= 0).any() else "log"
            axes.set(title=escape_label(term), xlabel="epoch", yscale=scale)
            axes.locator_params(axis="x", integer=True)

    caption = "The loss and its unweighted terms. The dotted line marks the selected epoch."
    return FigureSpec("training", "Learning curves", caption, draw, (1 + 3.2 * len(terms), 3.6))
