"""Checkpoints of every released format load, and give the known and the recorded outputs."""

from pathlib import Path

import numpy as np
import pytest
from checkpoint_outputs import USER_CLASSES, compute_outputs
from numpy.testing import assert_allclose

import deepkoop as dk
from deepkoop.serialization.records import load_record

VERSIONS = sorted(Path(__file__).parent.glob("version_*"))
POINTS = np.array([[0.4, 0.1], [0.6, 0.3]])
X, Y = POINTS.T
PENDULUM = dk.System({"x": "v", "v": "-v/2 - sin(x)"})
NEXT_POINTS = np.array(dk.simulate(PENDULUM, POINTS, dt=0.1, steps=1).runs)[:, 1]
SPIRAL = np.exp(-0.25 * 0.1)


def compute_contraction(function):
    return np.linalg.norm(function(NEXT_POINTS), axis=-1) / np.linalg.norm(
        function(POINTS), axis=-1
    )


# For each file: a function of its result, and the true value.
ANSWERS = {
    "plain_model": (lambda m: m.predict(POINTS, 4)[:, -1], POINTS * np.exp([-1, -0.7])),
    "delay_model": (lambda m: m.predict(np.cos([[[0], [0.2]]]), 5)[0, -1], np.cos(1.2)),
    "invariant_sets": (lambda sets: sets.indicators(POINTS), 1),
    "basins": (
        lambda b: [*b.assign([[-0.3], [1.5], [9]]), *b.saddles[0].between],
        [0, 1, -1, 0, 1],
    ),
    "stitched": (lambda s: s.predict([[-0.6], [1.5]], 40)[:, -1, 0].round(2), [-1, 1]),
    "map": (lambda h: h(POINTS), np.column_stack([2 * X, Y + X**2])),
    "comparison": (lambda c: sorted(pair.mean.real for pair in c.paired), [-1, -0.7]),
    "distances": (lambda d: d.matrix, 0),
    "training": (lambda features: features(POINTS)[:, 1:3], POINTS),
    "pair": (lambda p: p.source([[0.5, 0.5]])[:, 3:] - p.target([[1, 0.75]])[:, 3:], 0),
    "equilibria": (lambda found: [item.point[0] for item in found], [-1, 0, 1]),
    "check": (lambda check: check.rate, -1.7),
    "generator": (lambda g: sorted(np.real(np.array(g.rates, complex)))[-2:], [-1, -0.7]),
    "level_set": (lambda ring: ring.points[0], [0.3, 0]),
    "from_a_level_set": (lambda g: g(NEXT_POINTS) / g(POINTS), np.exp(-0.1)),
    "from_a_line": (lambda g: g(POINTS), X),
    "one_state": (lambda g: g.gradient([[0.5]]) / g([[0.5]]), 1 / (2 + np.sin(0.25))),
    "exact_map": (lambda h: h.inverse(h([[0.3, 0.4]])), [[0.3, 0.4]]),
    "transverse_set": (lambda line: line.time(POINTS), -np.log(X)),
    "inverted": (lambda h: compute_contraction(h.inverse), SPIRAL),
    "one_branch": (lambda h: h([[1.0]]) / h([[0.5]]), np.e),
    "pulled_back": (lambda g: g([[0.5]]), 0.5 + np.sin(0.5) / 2),
    "numerical_inverse": (lambda h: h.inverse([[0.5 + np.sin(0.5) / 2]]), 0.5),
    "linearized": (compute_contraction, SPIRAL),
    "linearized_data": (lambda h: h.inverse(h(POINTS)), POINTS),
    "rectified": (lambda h: h(NEXT_POINTS) - h(POINTS), [[0.1, 0]] * 2),
}


@pytest.mark.parametrize("name", ANSWERS)
@pytest.mark.parametrize("version", VERSIONS, ids=lambda version: version.name)
def test_frozen_checkpoint_matches_known_answer(version, name):
    compute_answer, expected = ANSWERS[name]
    assert_allclose(compute_answer(dk.load(version / f"{name}.ckpt")), expected, atol=1e-6)


@pytest.mark.parametrize(
    "path",
    [path for version in VERSIONS for path in sorted(version.glob("*.ckpt"))],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_frozen_checkpoint_reproduces_recorded_outputs(path, tmp_path):
    with np.load(path.parent / "outputs.npz") as archive:
        prefix = f"{path.stem}/"
        expected = {k.removeprefix(prefix): archive[k] for k in archive if k.startswith(prefix)}
    input_shape = tuple(expected.pop("input_shape"))
    # Saving again in the current format checks that the migrated result is whole.
    dk.save(load_record(path, classes=USER_CLASSES), tmp_path / "current.ckpt")
    outputs = compute_outputs(dk.load(tmp_path / "current.ckpt", classes=USER_CLASSES), input_shape)
    for name, value in expected.items():
        assert_allclose(outputs[name], value, rtol=1e-9, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("version", VERSIONS, ids=lambda version: version.name)
def test_frozen_checkpoint_restores_simulations_and_training_state(version):
    assert load_record(version / "plain_model.ckpt").simulations["target"].draw(0).names == (
        "p",
        "q",
    )
    assert len(load_record(version / "training.ckpt").training["state"]["history"]) == 2
