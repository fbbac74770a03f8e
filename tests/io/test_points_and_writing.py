"""Tables of points, and CSV output."""

import csv

import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from deepkoop.exceptions import DataError, DeepKoopError
from deepkoop.io.reading import read, read_points
from deepkoop.io.writing import write_table

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
floats = st.floats(allow_nan=False, allow_infinity=False)


@st.composite
def draw_ragged_trajectories(draw):
    shape = st.tuples(st.integers(2, 12), st.just(draw(st.integers(1, 3))))
    return draw(st.lists(arrays(float, shape, elements=floats), min_size=1, max_size=4))


@seeded
@given(
    trajectories=draw_ragged_trajectories(),
    dt=st.floats(1e-9, 1e9),
    origin=st.integers(-1000, 1000),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,", ",,"]),
    order=st.integers(0, 100),
    index=st.booleans(),
)
def test_csv_round_trip_preserves_extreme_values(
    tmp_path_factory, trajectories, dt, origin, marks, order, index
):
    names = ["a", "b", "c"][: trajectories[0].shape[1]]
    frame = pd.concat(
        pd.DataFrame(trajectory, columns=names).assign(
            run=index, time=dt * (origin + np.arange(len(trajectory)))
        )
        for index, trajectory in enumerate(trajectories)
    ).sample(frac=1, random_state=order)
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    frame.to_csv(path, sep=marks[0], decimal=marks[1], index=index, index_label="row")
    data = read(path, states=names)
    assert [trajectory.tolist() for trajectory in data.runs] == [
        trajectory.tolist() for trajectory in trajectories
    ]
    assert data.dt == pytest.approx(dt, rel=1e-10)


@seeded
@given(
    points=arrays(float, st.tuples(st.integers(1, 5), st.just(2)), elements=floats),
    name=st.sampled_from(["x", "=x", "-x", "time", "a, b", 'a "b"', "x[1]", "θ (°)", "% x"]),
)
def test_write_table_round_trip_preserves_points(tmp_path_factory, points, name):
    path = tmp_path_factory.getbasetemp() / "points.csv"
    write_table(path, {name: points[:, 0], "x[0]": points[:, 1]})
    assert read_points(path, [name, "x[0]"]).tolist() == points.tolist()


def test_write_table_escapes_formulas(tmp_path):
    write_table(tmp_path / "a.csv", {"=1+1": ["@sum", " -x", "a;=b"], "x": [-1.5, np.nan, 2]})
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.reader(file))
    assert rows == [["'=1+1", "x"], ["'@sum", "-1.5"], ["' -x", ""], ["a;=b", "2.0"]]


def test_write_table_omits_byte_order_mark_for_ascii_text(tmp_path):
    write_table(tmp_path / "a.csv", {"run": [0], "x": [1.5]})
    with (tmp_path / "a.csv").open(encoding="utf-8") as file:
        assert list(csv.DictReader(file)) == [{"run": "0", "x": "1.5"}]


def test_write_table_reports_failure(tmp_path):
    with pytest.raises(DeepKoopError, match="Cannot write"):
        write_table(tmp_path, {"x": [1]})


@pytest.mark.parametrize(
    ("table", "names"),
    [
        ("Points\n\nlabel;Y (m);X (m)\nrest;2,5;1,5\n;;\n", ["x", "y"]),
        ("1.5 2.5", ["x", "y"]),
        (",x,x\n0,1.5,2.5\n", ["x", "x"]),
    ],
)
def test_read_points_selects_columns_by_name(table, names, tmp_path):
    (tmp_path / "points.csv").write_text(table)
    assert read_points(tmp_path / "points.csv", names).tolist() == [[1.5, 2.5]]


@pytest.mark.parametrize("points", [[1.5, 2.5], [[1.5, 2.5]]])
def test_read_points_reads_single_point_from_array(points, tmp_path):
    np.save(tmp_path / "point.npy", points)
    assert read_points(tmp_path / "point.npy", ["x", "y"]).tolist() == [[1.5, 2.5]]
    scipy.io.savemat(tmp_path / "point.mat", {"point": points}, oned_as="column")
    assert read_points(tmp_path / "point.mat", ["x", "y"]).tolist() == [[1.5, 2.5]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("x,z\n1,2\n", "are x, z"),
        ("x,y,y\n1,2,3\n", "are x, y, y"),
        ("1,2,3\n", "3 without a header"),
        ("x,y\n1,2\n3,\n", "y is missing in row 3"),
        ("x,y\n1,2\nnan,nan\n3,4\n", "x is missing in row 3"),
    ],
)
def test_read_points_rejects_mismatched_columns(table, message, tmp_path):
    (tmp_path / "points.csv").write_text(table)
    with pytest.raises(DataError, match=message):
        read_points(tmp_path / "points.csv", ["x", "y"])


def test_write_table_marks_utf8_for_excel_and_reads_back(tmp_path):
    path = tmp_path / "a.csv"
    write_table(path, {"θ": [8.0, 4.0, 2.0], "time": [0.0, 0.5, 1.0]})
    assert path.read_bytes().startswith(b'\xef\xbb\xbf"\xce\xb8",')
    assert list(pd.read_csv(path)) == ["θ", "time"]
    data = read(path)
    assert (data.names, data.dt, data.runs[0].tolist()) == (("θ",), 0.5, [[8], [4], [2]])
