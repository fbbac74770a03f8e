import numpy as np
import pytest
from matplotlib import pyplot

import deepkoop as dk


@pytest.mark.parametrize("states", [1, 2, 10])
def test_plot_shows_model_eigenvalues_and_state_names(states):
    decays = np.linspace(0.5, 0.9, states)
    starts = np.random.default_rng(0).normal(size=(30, 1, states))
    data = dk.Trajectories(starts * decays ** np.arange(5)[:, None], dt=1)
    figure = dk.plot(dk.fit(data))
    figure.canvas.draw()
    trusted = figure.axes[0].collections[1].get_offsets()
    np.testing.assert_allclose(np.sort(trusted[:, 0]), [*decays, 1])
    assert "x1" in {axes.get_xlabel() for axes in figure.axes}
    pyplot.close(figure)


def test_plot_rejects_unsupported_type():
    with pytest.raises(dk.DeepKoopError, match="Cannot plot a list"):
        dk.plot([])
