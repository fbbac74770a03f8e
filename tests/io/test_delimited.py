"""Variants of delimited text read as the clean file does, or raise an error with the message."""

import csv
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from deepkoop.exceptions import DataError, DataWarning, DeepKoopError
from deepkoop.io.reading import read


def format_csv(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def format_dates(frame, date_format):
    timestamps = pd.Timestamp("2024-03-31 23:59:59") + pd.to_timedelta(frame.time, "s")
    return frame.assign(time=timestamps.dt.strftime(date_format))


def insert_line(frame, index, line):
    lines = format_csv(frame).splitlines()
    return "\n".join([*lines[:index], line, *lines[index:]])


VARIANTS = {
    "clean": format_csv,
    "semicolons": lambda f: format_csv(f, sep=";"),
    "decimal commas": lambda f: format_csv(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: format_csv(f, decimal=","),
    "tabs": lambda f: format_csv(f, sep="\t"),
    "tabs and decimal commas": lambda f: format_csv(f, sep="\t", decimal=","),
    "bars": lambda f: format_csv(f, sep="|"),
    "spaces": lambda f: "  " + format_csv(f, sep=" ").replace(" ", "   ").replace("\n", " \n  "),
    "spaces and decimal commas": lambda f: format_csv(f, sep=" ", decimal=","),
    "spaces after commas": lambda f: format_csv(f).replace(",", ", "),
    "spaces around commas": lambda f: format_csv(f).replace(",", " , "),
    "typographic signs": lambda f: (
        format_csv(f.assign(run=f.run.map("run {}".format)))
        .replace("-", "\u2212")
        .replace(" ", "\u00a0", 1)
    ),
    "quotes": lambda f: format_csv(f, quoting=csv.QUOTE_ALL),
    "byte-order mark": lambda f: "\ufeff" + format_csv(f),
    "CRLF": lambda f: format_csv(f, lineterminator="\r\n"),
    "CR": lambda f: format_csv(f, lineterminator="\r"),
    "double spacing": lambda f: format_csv(f, lineterminator="\r\r\n"),
    "capitals": lambda f: format_csv(f, header=["RUN", " Time ", "Angle", "SPEED"]),
    "units": lambda f: format_csv(f, header=["Run ID", "Time [s]", "angle (rad)", "speed / rad/s"]),
    "units between spaces": lambda f: (
        "run t (s) angle (rad) speed\n" + format_csv(f, sep=" ", header=False)
    ),
    "units below": lambda f: insert_line(f, 1, ",s,rad,rad/s"),
    "groups above": lambda f: "id,clock,sensor,sensor\n" + format_csv(f),
    "commented header": lambda f: "# gain 2 5 7\n# " + format_csv(f, sep=" "),
    "title": lambda f: "Trial 3, 12 March\nRate,4\n\n" + format_csv(f),
    "title with an unclosed quote": lambda f: '"Trial of 3 May\n' + format_csv(f),
    "unclosed quote above quoted cells": lambda f: (
        'Rig,"A\n' + format_csv(f, quoting=csv.QUOTE_ALL)
    ),
    "comment footer": lambda f: (
        format_csv(f) + "# 36 rows, 0 errors, 2 channels, 4 Hz, end\n# ok\n"
    ),
    "DOS end-of-file character": lambda f: format_csv(f, lineterminator="\r\n") + "\x1a",
    "Fortran exponents": lambda f: format_csv(f, sep=" ", float_format="%.17E").replace("E", "D"),
    "label in first row only": lambda f: format_csv(f.assign(run=f.run.mask(f.run.duplicated()))),
    "padded title": lambda f: "Trials,,,\n2024,,,\n,,,\n" + format_csv(f),
    "empty line": lambda f: insert_line(f, 5, "  ") + "\n\n\n",
    "empty row": lambda f: insert_line(f, 5, ",,,") + "\n,,,\n",
    "empty columns": lambda f: "\n".join(f",{line}," for line in format_csv(f).splitlines()),
    "index column": lambda f: format_csv(f, index=True),
    "R row numbers": lambda f: format_csv(
        f.set_index(f.index + 1), sep=" ", index=True, index_label=False
    ),
    "columns reversed": lambda f: format_csv(f.iloc[:, ::-1]),
    "rows reversed": lambda f: format_csv(f[::-1]),
    "rows shuffled": lambda f: format_csv(f.sample(frac=1, random_state=0)),
    "trajectories interleaved": lambda f: format_csv(f.sort_values("time")),
    "text labels": lambda f: format_csv(f.assign(run=[f"trial {9 + label}" for label in f.run])),
    "dates as an unnamed index": lambda f: format_csv(
        format_dates(f, "%Y-%m-%d %H:%M:%S.%f").set_index("time").rename_axis(None), index=True
    ),
    "time restarts": lambda f: format_csv(f.drop(columns="run")),
    "ISO dates": lambda f: format_csv(format_dates(f, "%Y-%m-%dT%H:%M:%S.%f+02:00")),
    "German dates": lambda f: format_csv(
        format_dates(f, "%d.%m.%Y %H:%M:%S.%f"), sep=";", decimal=","
    ),
    "American dates": lambda f: format_csv(format_dates(f, "%m/%d/%Y %H:%M:%S.%f")),
    "dates in words": lambda f: format_csv(format_dates(f, "%d %b %Y %I:%M:%S.%f %p")),
    "date and time": lambda f: format_csv(
        format_dates(f, "%H:%M:%S.%f").assign(date=format_dates(f, "%Y-%m-%d").time)
    ),
    "compact dates": lambda f: format_csv(format_dates(f, "%Y%m%d_%H%M%S.%f")),
    "time of day": lambda f: format_csv(f.assign(time=[f"12:00:{t:05.2f}" for t in f.time])),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variant_reads_as_clean_file(
    variant, frame, trajectories, read_text, assert_trajectories
):
    assert_trajectories(
        read_text(VARIANTS[variant](frame), states=["angle", "speed"]), trajectories
    )
    assert read_text(VARIANTS[variant](frame)).dimension == 2


@pytest.mark.parametrize("title", ["", "Three trials\n\n", '"\n', "\ufeff\n\n"])
@pytest.mark.parametrize("index", [False, True])
def test_label_and_time_are_inferred_without_header(
    title, index, frame, trajectories, read_text, assert_trajectories
):
    with pytest.warns(DataWarning, match="Using column"):
        data = read_text(title + format_csv(frame, header=False, index=index))
    assert_trajectories(data, trajectories)
    assert data.names == ("x1", "x2")


def test_columns_are_selected_by_index(frame, trajectories, read_text, assert_trajectories):
    data = read_text(format_csv(frame, header=False), run=0, time=1, states=[-1, 2])
    assert_trajectories(data, [trajectory[:, ::-1] for trajectory in trajectories])


def test_states_name_columns_without_header(trajectories, read_text):
    data = read_text(
        format_csv(pd.DataFrame(trajectories[0]), header=False), dt=1, states=["q", "p"]
    )
    assert data.names == ("q", "p")


@pytest.mark.parametrize("dt", [None, 0.25])
def test_label_and_time_with_unknown_names_are_not_states(
    dt, frame, trajectories, read_text, assert_trajectories
):
    with pytest.warns(DataWarning, match="'Zeit' as the time|'Wurf' as the trajectory label"):
        assert_trajectories(
            read_text(format_csv(frame, header=["Wurf", "Zeit", "a", "b"]), dt=dt), trajectories
        )


def test_leading_text_column_labels_trajectories(
    frame, trajectories, read_text, assert_trajectories
):
    labeled = frame.assign(run=frame.run.map("abc".__getitem__)).drop(columns="time")
    with pytest.warns(DataWarning, match="column 0 as the trajectory label"):
        assert_trajectories(read_text(format_csv(labeled, header=False), dt=0.25), trajectories)


def test_temperature_is_not_time(frame, read_text):
    assert read_text(format_csv(frame, header=["run", "t", "T", "k"])).names == ("T", "k")
    assert read_text(format_csv(frame[["angle"]], header=["T (K)"]), dt=1).names == ("T (K)",)


@pytest.mark.parametrize("name", ["step", "Id", "index", "x_value"])
def test_measurement_with_counter_name_is_state(name, frame, read_text):
    assert read_text(format_csv(frame, header=["run", "t", "a", name])).names == ("a", name)


def test_header_may_name_sensors_by_number(frame, read_text):
    table = format_csv(frame.drop(columns="run"), header=["time", "1", "2"])
    assert read_text(table).names == ("1", "2")


@pytest.mark.parametrize("header", ["", "x\n", "# x\n"])
@pytest.mark.parametrize("mark", [".", ","])
def test_single_column_is_one_state(header, mark, read_text, assert_trajectories):
    table = header + "8\n4\n2.5\n1.25\n".replace(".", mark)
    assert_trajectories(read_text(table, dt=0.25), [[8, 4, 2.5, 1.25]])


def test_instrument_preamble_is_skipped(read_text, assert_trajectories):
    preamble = "Logger\t\nDate\t2018/12/17\nSamples\t3\t3\t\nDelta_X\t2,5E-1\t2,5E-1\t\nEnd\t\t\t\n"
    table = "X_Value\tForce\tStrain\tComment\n\t-0,5\t1,5\n\t0,25\t2,5\n\t1,5\t0,1\n"
    with pytest.warns(DataWarning, match="'X_Value', 'Comment'"):
        data = read_text(preamble + table, dt=0.25)
    assert_trajectories(data, [[[-0.5, 1.5], [0.25, 2.5], [1.5, 0.1]]])
    assert data.names == ("Force", "Strain")


def test_comment_column_is_ignored_with_warning(
    frame, trajectories, read_text, assert_trajectories
):
    with pytest.warns(DataWarning, match="'note'"):
        assert_trajectories(
            read_text(format_csv(frame.assign(note="checked, twice"))), trajectories
        )


@pytest.mark.parametrize(
    ("table", "message", "options", "first_sample"),
    [
        ("8,5\n4,25\n2,1\n", "one number or two", {"decimal": ","}, [8.5]),
        ("8,5\n4,25\n2,1\n", "separator=','", {"separator": ","}, [8, 5]),
        ("a\tb\n1,234\t7\n5,678\t3\n", "decimals or thousands", {"decimal": ","}, [1.234, 7]),
        ("a;b\n1.234;7\n567;3\n", "decimals or thousands", {"decimal": "."}, [1.234, 7]),
        ("0,1\n.5,.6\n.2,.1\n", "header=True", {"header": True}, [0.5, 0.6]),
        ("0,1\n.5,.6\n.2,.1\n", "header=False", {"header": False}, [0, 1]),
        ("Trial, again\n.5,.6,3\n.2,.1,2\n", "header=False", {"header": False}, [0.5, 0.6, 3]),
        ("gain,2\n.5,.6\n.2,.1\n", "'gain' in row 1", {"skip": 1}, [0.5, 0.6]),
        (
            "time,Timestamp,x\n0,0,5\n1,9,3\n",
            "Select one with time=",
            {"time": "time", "states": "x"},
            [5],
        ),
        ("x,x\n5,1\n3,2\n", "repeat a name", {"states": 1}, [1]),
    ],
)
def test_ambiguity_error_names_resolving_option(table, message, options, first_sample, read_text):
    with pytest.raises(DataError, match=message):
        read_text(table, dt=1)
    assert read_text(table, dt=1, **options).runs[0][0].tolist() == first_sample


def test_ambiguous_date_order_requires_date_format(read_text):
    table = "date,x\n01/02/2024,8\n02/02/2024,4\n03/02/2024,2\n"
    with pytest.raises(DataError, match="date_format='%d/%m/%Y'"):
        read_text(table)
    assert read_text(table, date_format="%d/%m/%Y").dt == 86400


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le"])
def test_encoding_option_overrides_detection(encoding, tmp_path):
    (tmp_path / "a.csv").write_text("time,высота\n0,8\n1,4\n", encoding=encoding)
    with pytest.raises(DataError, match="encoding="):
        read(tmp_path / "a.csv", encoding="ascii" if encoding == "cp1251" else None)
    assert read(tmp_path / "a.csv", encoding=encoding).names == ("высота",)


@pytest.mark.parametrize("index", [1, 5, 400])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0,1.3,about 3,2", "'about 3' in row {}"),
        ("0,soon,3,2", "'soon' in row {}"),
        ("0,1.3,3,2,5", "line {}|does not name the 5 columns"),
        (",1.3,3,2", "no trajectory label in row {}"),
    ],
)
def test_invalid_row_error_gives_location(index, line, message, read_text):
    frame = pd.DataFrame({"run": 0, "time": range(500), "a": np.sin(range(500)), "b": 0.5})
    with pytest.raises(DataError, match=message.format(index + 1)):
        read_text(insert_line(frame, index, line))


def test_repeated_header_does_not_hide_rows_above(frame, read_text):
    with pytest.raises(DataError, match="'time' in row 14"):
        read_text(insert_line(frame, 13, "run,time,angle,speed"))


@pytest.mark.parametrize("table", ["", "\n\n", "run,time,x\n", "Just some words."])
def test_file_without_numbers_raises(table, read_text):
    with pytest.raises(DataError, match="no rows of numbers"):
        read_text(table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"states": ["angel"]}, "no column 'angel'.*'angle'"),
        ({"states": ["time", "angle"]}, "cannot be a state"),
        ({"states": []}, "states="),
        ({"run": 9}, "no column 9"),
        ({"run": True}, "no column True"),
        ({"stride": 0}, "stride"),
        ({"window": 3}, "`window` must be"),
        ({"window": (50, 60)}, "between 0 and 3.5"),
        ({"resample": -1}, "resample"),
        ({"resample": 1e-12}, "far finer"),
        ({"separator": "tab"}, "one character"),
        ({"separator": ";"}, "separator="),
        ({"decimal": ";"}, "decimal"),
        ({"header": 3}, "skip="),
        ({"skip": 1000}, "skip="),
        ({"encoding": "klingon"}, "encoding"),
        ({"date_format": "%Q"}, "date_format"),
        ({"variable": "x"}, "for arrays"),
    ],
)
def test_invalid_option_error_names_option(options, message, frame, read_text):
    with pytest.raises(DeepKoopError, match=message):
        read_text(format_csv(frame), **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["T (°C)", "µ", "±", "Größe €"])
def test_common_encoding_is_detected(encoding, name, tmp_path):
    content = "\ufeff" * (encoding == "utf-16-be") + f"time\t{name}\r\n0\t8\r\n1\t4\r\n"
    (tmp_path / "a.txt").write_bytes(content.encode(encoding))
    data = read(tmp_path / "a.txt")
    assert (data.names, data.runs[0].tolist()) == ((name,), [[8], [4]])


@pytest.mark.parametrize("name", ["θ", "Δp", "Ω", "€", "温度"])
@pytest.mark.parametrize("row_count", [2, 2000])
def test_valid_utf8_is_never_decoded_as_cp1252(name, row_count, read_text):
    assert read_text(f"{name}\n" + "0.5\n" * row_count, dt=1).names == (name,)


def test_binary_file_with_unknown_suffix_raises(read_text):
    with pytest.raises(DataError, match="binary data with an unknown suffix"):
        read_text("x\n1\x002\n3\n", dt=1)


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("speed,pressure\nrpm,bar", ("speed", "pressure")),
        ("speed,pressure\nkPa,degC", ("speed", "pressure")),
        ("CH1,CH2\nVolt,Volt", ("CH1", "CH2")),
        ("CH1,CH2\nfurlong,furlong", ("CH1", "CH2")),
        ("V,A\nVolt,Amp", ("V", "A")),
        ("height,strain\nmm,1", ("height", "strain")),
        ("Date,2024-01-05\nRate,4\nx,y\nm,m", ("x", "y")),
        ('"speed\n(rpm)","oil\r\npressure"', ("speed (rpm)", "oil pressure")),
        ('"A title,\n1,2"\nx,"y\n2"', ("x", "y 2")),
    ],
)
def test_header_names_come_from_names_row(header, names, read_text):
    data = read_text(f"{header}\n8.5,1.5\n4.5,2.5\n2.5,0.5\n", dt=1)
    assert (data.names, data.runs[0][:, 0].tolist()) == (names, [8.5, 4.5, 2.5])


def test_ambiguous_header_row_warns_and_skip_selects_it(read_text):
    table = "Operator,Smith\nspeed,pressure\n8.5,1.5\n4.5,2.5\n"
    with pytest.warns(DataWarning, match="could be the header.*skip="):
        assert read_text(table, dt=1).names == ("speed", "pressure")
    assert read_text(table, dt=1, skip=0).names == ("Operator", "Smith")


def test_multiline_cell_does_not_shift_blank_and_missing_rows(read_text, assert_trajectories):
    table = 'x,note\n8,"a\nb"\n\n4,c\nnan,\n2,d\n1,e\n'
    with pytest.warns(DataWarning, match="empty line 4|1 of 5 samples"):
        assert_trajectories(read_text(table, dt=1, states="x"), [[8, 4], [2, 1]], dt=1)


def test_plumed_header_is_read_across_restart(read_text, assert_trajectories):
    header = "#! FIELDS time phi psi\n" + "#! SET min_phi -pi\n#! SET max_phi 3.14\n" * 2
    data = read_text(f"{header} 0.0 -1.5 2.5\n 0.25 -1.0 2.0\n{header} 0.5 -0.75 1.25\n")
    assert data.names == ("phi", "psi")
    assert_trajectories(data, [[[-1.5, 2.5], [-1, 2], [-0.75, 1.25]]])


@pytest.mark.parametrize("start", ["2024-10-26 11:59:58", "2024-10-26 23:59:58"])
@pytest.mark.parametrize(
    "date_format",
    [
        "%m/%d/%y %I:%M:%S %p",
        "%d.%m.%y %H:%M:%S",
        "%d/%m/%y %H:%M:%S",
        "%d-%b-%y %H:%M:%S",
        "%Y-%m-%d %I:%M:%S %p",
        "%I:%M:%S %p",
        "%H:%M:%S",
        "%H:%M:%S,000",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y-%m-%d %H:%M:%S,250",
        "%d.%m.%Y %H:%M:%S CEST",
        "%Y/%m/%d %H:%M:%S UTC+01:00",
    ],
)
def test_timestamp_format_is_parsed_across_noon_and_midnight(start, date_format, read_text):
    times = pd.date_range(start, periods=4, freq="s").strftime(date_format)
    data = read_text(format_csv(pd.DataFrame({"time": times, "x": [8, 4, 2, 1]}), sep=";"))
    assert (data.dt, [item.tolist() for item in data.runs]) == (1, [[[8], [4], [2], [1]]])


def test_two_digit_year_that_may_come_first_requires_date_format(read_text):
    table = "date,x\n24/10/26,8\n24/10/27,4\n24/10/28,2\n"
    with pytest.raises(DataError, match="date_format='%y/%m/%d'"):
        read_text(table)
    assert read_text(table, date_format="%y/%m/%d").dt == 86400


@pytest.mark.parametrize("decimal", [None, ","])
def test_thousands_points_beside_decimal_commas_raise(decimal, read_text):
    with pytest.raises(DataError, match=r"'4\.375' in row 2.*thousands"):
        read_text("x;n\n0,9035;4.375\n0,094;675\n-0,74;2.894\n", dt=1, decimal=decimal)


def test_decimal_marks_may_differ_between_columns(read_text, assert_trajectories):
    table = "time;x;y\n0.0;8,5;1,5\n0.25;\u22124,5;2,5\n"
    assert_trajectories(read_text(table), [[[8.5, 1.5], [-4.5, 2.5]]])


def test_decimal_commas_after_many_integer_rows_are_read(read_text):
    data = read_text("x;y\n" + "0;0\n" * 400 + "1,5;2\n0,25;1\n", dt=1, run=False)
    assert data.runs[0][-2:].tolist() == [[1.5, 2], [0.25, 1]]


def test_numbered_channels_above_units_are_names(read_text):
    with pytest.warns(DataWarning, match="'x-axis' as the time"):
        data = read_text("x-axis,1,2\nsecond,Volt,Volt\n0,8,1\n0.5,4,3\n1,2,2\n")
    assert (data.names, data.dt) == (("1", "2"), 0.5)


def test_commented_header_with_comma_separates_integers(read_text):
    assert read_text("# x,y\n8,5\n4,25\n2,1\n", dt=1).runs[0].tolist() == [[8, 5], [4, 25], [2, 1]]


def test_digits_with_underscore_are_not_number(read_text):
    with pytest.raises(DataError, match="'1_2' in row 2"):
        read_text("time,x,well\n0,8,1_2\n1,4,1_3\n")


def test_file_content_is_released_before_parsing(tmp_path, monkeypatch):
    def record_memory(*arguments, parse=pd.read_csv, **options):
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
        return parse(*arguments, **options)

    allocated_bytes, path = [], tmp_path / "a.csv"
    path.write_text("x,y\n" + "0.123456789012345,0.987654321098765\n" * 100_000)
    monkeypatch.setattr(pd, "read_csv", record_memory)
    tracemalloc.start()
    data = read(path, dt=1)
    tracemalloc.stop()
    assert data.lengths.tolist() == [100_000]
    assert max(allocated_bytes) < path.stat().st_size / 2


def test_missing_label_of_interleaved_trajectory_is_not_filled_in(read_text):
    with pytest.raises(DataError, match="no trajectory label in row 3"):
        read_text("run,x\nEU,8\nNA,6\nEU,4\nNA,3\n", dt=1)
