"""LabVIEW measurement files."""

import numpy as np
import pytest

from deepkoop.exceptions import DataError, DataWarning

DT = 3.90625e-5
VALUES = np.array([[0.914, 1.204], [0.537, 1.208], [0.616, 1.213], [0.895, 1.212], [0.574, 1.222]])
TIMES = DT * np.arange(5)


def format_header(x_columns, separator="Tab", decimal="."):
    return (
        f"LabVIEW Measurement\t\nWriter_Version\t2\nSeparator\t{separator}\n"
        + (f"Decimal_Separator\t{decimal}\n" if decimal else "")
        + f"X_Columns\t{x_columns}\nDate\t2020/01/31\nTime\t09:51:39.19\n***End_of_Header***\t\n"
    )


def format_segment(x_columns, *, origin=0.0, steps=(DT, DT), times=TIMES, comment=""):
    gap = "\t\t" if x_columns == "Multi" else "\t"
    lines = [
        "\t\nChannels\t2\t\t",
        f"Samples\t5{gap}5\t\nY_Unit_Label\tVolts{gap}°C\t",
        f"X0\t{origin:.16E}{gap}{origin:.16E}\t\nDelta_X\t{steps[0]:E}{gap}{steps[1]:E}\t",
        "***End_of_Header***\t\t\t",
        "X_Value\tForce\t" + "X_Value\t" * (x_columns == "Multi") + "Strain\tComment",
    ]
    for time, (force, strain) in zip(origin + times, VALUES, strict=True):
        first = "" if x_columns == "No" else f"{time:.6f}"
        second = f"{time * steps[1] / steps[0]:.6f}\t" * (x_columns == "Multi")
        lines.append(f"{first}\t{force}\t{second}{strain}{comment}")
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("x_columns", ["No", "One", "Multi"])
@pytest.mark.parametrize("decimal", [".", ",", None])
def test_dt_comes_from_delta_x(x_columns, decimal, read_text, assert_trajectories):
    segment = format_segment(x_columns).replace(".", decimal or ",")
    data = read_text((format_header(x_columns, decimal=decimal) + segment).replace("\n", "\r\n"))
    assert_trajectories(data, [VALUES], dt=DT)
    assert data.names == ("Force", "Strain")


def test_comma_separator_and_special_block_are_read(read_text, assert_trajectories):
    special = "***Start_Special***\nX_Value\t1\n5\t6\n***End_Special***\n"
    text = format_header("One", separator="Comma") + special + format_segment("One")
    assert_trajectories(read_text(text.replace("\t", ",")), [VALUES], dt=DT)


@pytest.mark.parametrize("x_columns", ["No", "One", "Multi"])
@pytest.mark.parametrize(("origin", "expected"), [(5 * DT, [10]), (0, [5, 5])])
def test_segments_are_joined_only_if_time_continues(x_columns, origin, expected, read_text):
    segments = format_segment(x_columns) + format_segment(x_columns, origin=origin)
    data = read_text(format_header(x_columns) + segments)
    assert data.lengths.tolist() == expected
    assert data.dt == pytest.approx(DT, rel=1e-3)
    np.testing.assert_array_equal(np.concatenate(data.runs), np.tile(VALUES, (2, 1)))


def test_uneven_x_values_override_delta_x(read_text):
    times = np.array([0, 0.7, 2, 2.9, 4.2])
    text = format_header("One") + format_segment("One", steps=(1, 1), times=times, comment="\tOK")
    with pytest.raises(DataError, match=r"uneven.*resample="):
        read_text(text, states="Force")
    with pytest.warns(DataWarning, match="'Comment'"):
        assert read_text(text, resample=1).lengths.tolist() == [5]


@pytest.mark.parametrize("x_columns", ["No", "Multi"])
def test_channels_with_different_steps_require_states(x_columns, read_text, assert_trajectories):
    text = format_header(x_columns) + format_segment(x_columns, steps=(DT, 2 * DT))
    with pytest.raises(DataError, match=r"different sample times.*states="):
        read_text(text)
    assert_trajectories(read_text(text, states="Strain"), [VALUES[:, 1]], dt=2 * DT)


def test_empty_channel_is_ignored_with_warning(read_text, assert_trajectories):
    segment = format_segment("One").replace("\tComment", "\tUntitled\tComment")
    with pytest.warns(DataWarning, match="columns 'Untitled', which"):
        assert_trajectories(read_text(format_header("One") + segment), [VALUES], dt=DT)


def test_dt_replaces_placeholder_delta_x_but_not_measured_one(read_text):
    assert read_text(format_header("No") + format_segment("No", steps=(1, 1)), dt=0.1).dt == 0.1
    with pytest.raises(DataError, match="time=False"):
        read_text(format_header("No") + format_segment("No"), dt=0.1)
