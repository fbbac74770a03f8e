"""Invariances of a fit, over systems, trajectories and units that Hypothesis draws."""

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import deepkoop as dk

SEEDED = settings(derandomize=True, deadline=None, max_examples=15, database=None)


@st.composite
def draw_linear_map(draw):
    """Draw multipliers, and ragged runs of a linear map that has them."""
    multipliers = (
        np.sort(draw(st.lists(st.integers(5, 19), min_size=1, max_size=4, unique=True))) / 20
    )
    generator, size = np.random.default_rng(draw(st.integers(0, 1000))), len(multipliers)
    mixing = np.linalg.qr(generator.normal(size=(size, size)))[0]
    lengths = draw(st.lists(st.integers(5, 12), min_size=8, max_size=12))
    runs = [
        generator.normal(size=size) * multipliers ** np.arange(n)[:, None] @ mixing for n in lengths
    ]
    return [1, *multipliers[::-1]], runs


@SEEDED
@given(draw_linear_map(), st.data())
def test_fit_is_invariant_to_order_and_units(system, data):
    multipliers, runs = system
    size_bounds = {"min_size": runs[0].shape[1], "max_size": runs[0].shape[1]}
    scale = 10.0 ** np.array(data.draw(st.lists(st.integers(-6, 6), **size_bounds)))
    offset = scale * data.draw(st.lists(st.integers(-1000, 1000), **size_bounds))
    changed = [run * scale + offset for run in data.draw(st.permutations(runs))]
    model = dk.fit(dk.Trajectories(changed, dt=1))
    assert_allclose(model.spectrum.multipliers, multipliers, atol=1e-8)
    assert_allclose((model.predict(changed[0][:1], 4)[0] - changed[0][:5]) / scale, 0, atol=1e-8)


@SEEDED
@given(draw_linear_map(), st.floats(-1e4, 1e4))
def test_rates_are_invariant_to_time_origin(system, origin):
    multipliers, runs = system
    frames = [
        pd.DataFrame(run).add_prefix("x").assign(run=index, time=origin + 0.1 * np.arange(len(run)))
        for index, run in enumerate(runs)
    ]
    rates = dk.fit(dk.read(pd.concat(frames))).spectrum.rates
    assert_allclose(rates, np.log(multipliers) / 0.1, atol=1e-6)


@SEEDED
@given(
    system=draw_linear_map(),
    dictionary=st.sampled_from([None, dk.RBF(5), dk.Polynomials(2), dk.Fourier(4)]),
)
def test_save_and_load_round_trip(tmp_path_factory, system, dictionary):
    path, starts = tmp_path_factory.mktemp("saved") / "model.ckpt", system[1][0][:2]
    model = dk.fit(dk.Trajectories(system[1], dt=0.3), dictionary=dictionary)
    dk.save(model, path)
    assert repr(dk.load(path)) == repr(model)
    assert_allclose(dk.load(path).predict(starts, 5), model.predict(starts, 5), atol=1e-12)
