"""Seeded round trips in every format, and mutated text. DEEPKOOP_EXAMPLE_FACTOR adds examples."""

import os
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray as xr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from deepkoop.exceptions import DataError
from deepkoop.io.reading import read

DT = 0.25
# Names that resemble a role, a unit, a comment or a separator, and arbitrary ones.
NAMES = st.sampled_from(
    [
        "Id",
        "t (°C)",
        "T",
        "step",
        "index",
        "m",
        "V",
        "θ",
        "x[1]",
        "a b",
        "a,b",
        "a;b",
        'a"b',
        "c\nd",
        "%RH",
    ]
) | st.text("abcxyzµöΔ_ 12.-", max_size=5).map("q{}".format).map(
    lambda name: " ".join(name.split())
)
UNITS = st.sampled_from(["m", "rpm", "bar", "Volt", "°C", "m/s", "[-]", "µA"])


def seed_examples(count):
    count *= int(os.environ.get("DEEPKOOP_EXAMPLE_FACTOR", "1"))
    return settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=count,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def draw_blocks(draw):
    """Return (trajectory, time, state) values, whose first and last axes are often singletons."""
    shape = [draw(st.integers(*bounds)) for bounds in [(1, 3), (2, 7), (1, 3)]]
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    return generator.normal(size=shape) * 10.0 ** draw(st.integers(-9, 9))


@st.composite
def draw_frames(draw):
    """Return a block, and its table with a time column and optional labels, in any order."""
    block = draw(draw_blocks())
    count, length, width = block.shape
    names = draw(st.lists(NAMES, min_size=width, max_size=width, unique=True))
    frame = pd.DataFrame(block.reshape(-1, width), columns=names)
    frame.insert(draw(st.integers(0, width)), "time", np.tile(DT * np.arange(length), count))
    if draw(st.booleans()):
        frame.insert(draw(st.integers(0, width)), "run", np.arange(count).repeat(length))
    return block, frame


def assert_same_values(data, block, tolerance=0):
    assert data.dt == DT
    assert [trajectory.shape for trajectory in data.runs] == [block.shape[1:]] * len(block)
    np.testing.assert_allclose(data.runs, block, rtol=tolerance)


@seed_examples(150)
@given(
    sample=draw_frames(),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|.", " .", " ,", ",,"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "Logger 7\n", "Rate: 4 Hz\n\n"]),
    units=st.none() | st.lists(UNITS, min_size=5, max_size=5),
)
def test_text_round_trip_preserves_values(
    tmp_path_factory, sample, marks, encoding, newline, title, units
):
    block, frame = sample
    layout = {"sep": marks[0], "decimal": marks[1], "index": False, "lineterminator": "\n"}
    text = title + frame[:0].to_csv(**layout)
    text += marks[0].join(units[: frame.shape[1]]) + "\n" if units else ""
    text += frame.to_csv(header=False, **layout)
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    encoding = "utf-8" if encoding == "cp1252" and {"θ", "Δ"} & set(text) else encoding
    path.write_text(text, encoding=encoding, newline=newline)
    data = read(path)
    assert_same_values(data, block)
    names = [name.replace("\n", " ") for name in frame if name not in ("run", "time")]
    assert [name.lstrip("%") for name in data.names] == [name.lstrip("%") for name in names]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "npy", "lvm"])
@seed_examples(15)
@given(sample=draw_frames())
def test_table_round_trip_preserves_values(tmp_path_factory, suffix, sample):
    block, frame = sample
    path = tmp_path_factory.getbasetemp() / f"round_trip.{suffix}"
    if suffix == "xlsx":
        frame.to_excel(path, index=False)
    elif suffix == "parquet":
        frame.to_parquet(path)
    elif suffix == "npy":
        np.save(path, frame.to_records(index=False))
    else:
        header = "\t".join(["X_Value", *(f"channel {i}" for i in range(block.shape[2])), "Comment"])
        segments = [
            "\t\nDelta_X"
            + f"\t{DT}" * block.shape[2]
            + f"\n{header}\n"
            + pd.DataFrame(values).set_axis([""] * len(values)).to_csv(sep="\t", header=False)
            for values in block
        ]
        path.write_text("LabVIEW Measurement\t\n" + "".join(segments))
    assert_same_values(read(path), block, tolerance=1e-14 if suffix == "xlsx" else 0)


@pytest.mark.parametrize("suffix", ["npy", "npz", "mat", "pt", "h5", "nc"])
@seed_examples(30)
@given(block=draw_blocks(), order=st.none() | st.permutations(range(3)), has_times=st.booleans())
def test_array_round_trip_preserves_values(
    save_variables, tmp_path_factory, suffix, block, order, has_times
):
    path = tmp_path_factory.getbasetemp() / f"array.{suffix}"
    dimensions = [("run", "time", "state")[axis] for axis in order or range(3)]
    times = DT * np.arange(block.shape[1])
    array = block.transpose(order or range(3)).copy()
    if suffix == "npy":
        np.save(path, array)
    elif suffix == "nc":
        xr.DataArray(array, {"time": times} if has_times else None, dimensions).to_netcdf(path)
    else:
        save_variables(path, {"X": array} | ({"t": times} if has_times else {}))
    is_ambiguous = order is None and block.shape[1] < block.shape[2]
    with suppress(*[DataError] * is_ambiguous):
        assert_same_values(read(path, dt=DT, axes=order and dimensions), block)


@seed_examples(40)
@given(block=draw_blocks(), has_times=st.booleans())
def test_cell_array_round_trip_preserves_values_or_raises(tmp_path_factory, block, has_times):
    path = tmp_path_factory.getbasetemp() / "cells.mat"
    times = DT * np.arange(block.shape[1])
    cells = [cell for values in block for cell in ([times, values.T] if has_times else [values])]
    scipy.io.savemat(path, {"X": np.fromiter(cells, object).reshape(len(block), -1)})
    with suppress(*[DataError] * (not has_times)):
        assert_same_values(read(path, dt=None if has_times else DT), block)


def test_short_state_that_rises_by_about_dt_stays_state(tmp_path):
    values = np.array([[0.1, -0.13], [0.6, 0.105], [-0.5, 0.36]])
    np.save(tmp_path / "short.npy", values)
    assert (read(tmp_path / "short.npy", dt=0.25).runs[0] == values).all()


TEXT_FILES = [
    b"run,time,x,y\n0,0,8.5,1\n0,0.5,4,2.5\n0,1,2,3\n1,0,6,1e-3\n1,0.5,3,7\n",
    b'Title\r\n\r\nid;"Date";"T\n(\xb0C)"\r\n;;K\r\n'
    b"a;10/26/24 11:59:59 PM;8,5\r\na;10/27/24 12:00:00 AM;4,25\r\n",
    b"#! FIELDS time phi\n#! SET min_phi -pi\n 0.0 1.5\n 1.0 2.5\n 2.0 nan\n 3.0 1\n 4.0 2\n",
    b"0\t1.5\t10:30:00,000\n1\t2.5\t10:30:00,500\n2\t0.5\t10:30:01,000\n",
    b"step t x\n1 0.0 8\n2 0.1 4\n\n3 0.2 2\n5 0.4 1\n",
    b"LabVIEW Measurement\t\nSeparator\tTab\nDecimal_Separator\t,\n"
    + b"\t\nX0\t0\t0\nDelta_X\t0,5\t0,5\nX_Value\ta\tb\tComment\n\t1,5\t2\n\t0,5\t4\tok\n" * 2,
    "time\tθ\n0\t8\n1\t4\n2\t2\n".encode("utf-16"),
]
INSERTIONS = st.binary(max_size=2) | st.sampled_from(
    [
        *(bytes([byte]) for byte in b'",;\t \n\r.-:/#([0'),
        b"1e308",
        b"-1e308",
        b"1e-320",
        b"inf",
        b"nan",
        b"9" * 400,
        b"True",
        b"time",
        b"\n\n",
    ]
)


@pytest.mark.filterwarnings("ignore::deepkoop.exceptions.DataWarning")
@seed_examples(300)
@given(
    content=st.sampled_from(TEXT_FILES),
    edits=st.lists(
        st.tuples(st.integers(0, 210), st.integers(0, 12), INSERTIONS), min_size=1, max_size=4
    ),
    options=st.sampled_from(
        [{}, {"dt": 0.5}, {"resample": True}, {"time": False, "dt": 1}, {"header": True}]
    ),
)
def test_mutated_text_gives_result_or_data_error(tmp_path_factory, content, edits, options):
    for position, deleted_count, inserted in edits:
        position %= len(content) + 1
        content = content[:position] + inserted + content[position + deleted_count :]
    path = tmp_path_factory.getbasetemp() / "mutated.csv"
    path.write_bytes(content)
    with suppress(DataError):
        data = read(path, **options)
        assert data.dt > 0
        assert np.isfinite(np.concatenate(data.runs)).all()
