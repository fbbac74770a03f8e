"""Write a small checkpoint of each kind, and its outputs, for the compatibility tests.

Run it once for each format version, at its release. An existing file is never replaced.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from checkpoint_outputs import USER_CLASSES, SquaredRBF, Waves, compute_outputs

import deepkoop as dk
from deepkoop.serialization.file import VERSION
from deepkoop.serialization.records import Record
from deepkoop.systems import Conjugate, Quadratic, Simulation, VanDerPol, random_starts

DIRECTORY = Path(__file__).parents[1] / "tests" / "checkpoints" / f"version_{VERSION}"
WELLS = dk.System({"x": "x - x**3"})
NODE = dk.System({"x": "-x", "y": "-0.7*y"})
PENDULUM = dk.System({"x": "v", "v": "-v/2 - sin(x)"})
BOX = [[-1.0, 1.0], [-1.0, 1.0]]
# The shape of one input point, where it is not (2,).
INPUT_SHAPES = {
    **dict.fromkeys(("basins", "stitched", "one_state", "one_branch"), (1,)),
    **dict.fromkeys(("pulled_back", "numerical_inverse"), (1,)),
    "delay_model": (2, 1),
    "wide_model": (14,),
}
SMALL_TRAINING = ("data.runs=40", "learn.hidden=[3]", "learn.rounds=2", "learn.progress=false")
# Checkpoint name: the file that the command writes, and the command's overrides.
COMMANDS = {
    "command_forecast": (
        "dictionary.ckpt",
        *("experiment=learn_duffing", "learn.outputs=1", "learn.optimizer=adam", *SMALL_TRAINING),
    ),
    "command_principal": (
        "dictionary.ckpt",
        *("experiment=match_van_der_pol", "target.runs=40", *SMALL_TRAINING),
    ),
    "command_full_spectrum": (
        "dictionary.ckpt",
        *("experiment=match_van_der_pol_paper", "target.runs=40", "learn.outputs=1"),
        *SMALL_TRAINING,
    ),
    "command_linearize": ("model.ckpt", "task=linearize", "data=quadratic"),
}


def build_results() -> dict[str, object]:
    wells = dk.simulate(WELLS, random_starts([[-2, 2]], 24), dt=0.25, steps=20)
    source = Simulation(NODE, BOX, 0.25, 5, 30)
    target = Simulation(Conjugate(NODE, {"p": "2*x", "q": "y + x**2"}), BOX, 0.25, 5, 30)
    a, b, pins = source.draw(0), target.draw(1), ([[0.5, 0.5]], [[1.0, 0.75]])
    combined = dk.RBF(2) + dk.ThinPlate(2) + dk.Fourier(2) + dk.Monomials(2) + dk.Neural(1, [2])
    plain = dk.fit(a, dictionary=combined + torch.nn.Tanh(), ridge=1e-9)
    epochs = []
    options = {"hidden": [3], "rounds": 1, "progress": False}
    dk.learn(a, outputs=1, optimizer="lbfgs", callback=epochs.append, **options)
    spiral = dk.laplace_average(PENDULUM)
    ring = dk.level_set(spiral, through=[0.3, 0])
    field = {"x": "-(x + sin(x)/2) / (1 + cos(x)/2)"}
    warp = dk.conjugacy(dk.System(field), dk.System({"y": "-y"}), ["x + sin(x)/2"])
    exact = dk.linearize(Quadratic())
    noisy = Simulation(NODE, BOX, 0.25, 10, 30, noise=0.01).draw(0)
    sensors = np.stack(a.runs) @ np.random.default_rng(0).normal(size=(2, 14))
    cycle = Simulation(VanDerPol(), [[-2, 2]] * 2, 0.2, 20, 20).draw(0)
    torch.manual_seed(0)
    return {
        "plain_model": Record(plain, {"seed": 0}, {"data": source, "target": target}),
        "delay_model": dk.fit(dk.Trajectories(np.cos(0.2 * np.arange(100)), dt=0.1)),
        "noisy_model": dk.fit(noisy),
        "wide_model": dk.fit(dk.Trajectories(sensors, dt=0.25)),
        "user_dictionary": dk.fit(a, dictionary=Waves(1.7), ridge=1e-9),
        "user_rbf": dk.fit(a, dictionary=SquaredRBF(3), ridge=1e-9),
        "invariant_sets": dk.invariant_sets(dk.fit(a, dictionary=dk.Identity(), ridge=0.0)),
        "basins": (basins := dk.find_basins(wells, dictionary=dk.Polynomials(9))),
        "cycle_basins": dk.find_basins(cycle, dictionary=dk.Polynomials(5)),
        "stitched": dk.stitch(wells, basins=basins, dictionary=dk.RBF(6), ridge=1e-10),
        "map": dk.match(a, b, pins=pins),
        "full_spectrum_map": dk.match(
            a, a, pins=(pins[0], pins[0]), dictionary=dk.Identity(), method="full_spectrum"
        ),
        "comparison": dk.compare(a, b),
        "distances": dk.distance_matrix([a, b]),
        "training": Record(epochs[-1].best, training={"state": epochs[-1].state}),
        "pair": dk.learn(a, b, pins=pins, **options),
        "equilibria": dk.equilibria(WELLS),
        "check": dk.check_eigenfunction(NODE, "x*y"),
        "generator": dk.generator(Quadratic(), degree=2),
        "level_set": ring,
        "from_a_level_set": dk.characteristics(PENDULUM, rate=-1, on=ring, values="1"),
        "from_a_line": dk.characteristics(NODE, rate=-1, on="x = 1", values="1 + 0*y"),
        "one_state": dk.integrating_factor(dk.System({"x": "2 + sin(x**2)"}), rate=1, box=[0, 1]),
        "exact_map": dk.compose(exact, dk.rectify(exact.target)),
        "transverse_set": dk.transverse_set(NODE, "x = 1"),
        "inverted": dk.linearize(PENDULUM).inverted(),
        "one_branch": dk.linearize(dk.System({"x": "x**2"}), at=[1], rate=1),
        "pulled_back": warp.pull_back(dk.eigenfunction(warp.target, "y")),
        "numerical_inverse": warp,
        "linearized": dk.linearize(PENDULUM),
        "linearized_data": dk.linearize(b),
        "rectified": dk.rectify(PENDULUM, at=[1, 0]),
    }


def freeze_command(path: Path, file_name: str, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "deepkoop", *overrides, f"hydra.run.dir={directory}"]
        subprocess.run(command, check=True)
        shutil.copy(Path(directory) / file_name, path)


def record_outputs() -> None:
    outputs = {}
    for path in sorted(DIRECTORY.glob("*.ckpt")):
        shape = INPUT_SHAPES.get(path.stem, (2,))
        values = compute_outputs(dk.load(path, classes=USER_CLASSES), shape)
        values["input_shape"] = np.array(shape)
        outputs |= {f"{path.stem}/{name}": value for name, value in values.items()}
    np.savez_compressed(DIRECTORY / "outputs.npz", allow_pickle=False, **outputs)


if __name__ == "__main__":
    for name, result in build_results().items():
        if not (path := DIRECTORY / f"{name}.ckpt").exists():
            dk.save(result, path)
    for name, arguments in COMMANDS.items():
        if not (path := DIRECTORY / f"{name}.ckpt").exists():
            freeze_command(path, *arguments)
    if not (DIRECTORY / "outputs.npz").exists():
        record_outputs()
