import mmap
import pickle
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

from deepkoop.exceptions import DataError, DataWarning
from deepkoop.io import containers
from deepkoop.io.reading import read


def build_cell_array(arrays):
    return np.array([*arrays, None], dtype=object)[:-1]


def build_times(trajectory):
    return 0.25 * np.arange(len(trajectory))


@pytest.fixture(params=["npz", "mat", "pt", "h5"])
def container(request, tmp_path):
    return tmp_path / f"runs.{request.param}"


@pytest.fixture
def block(trajectories):
    return np.stack([trajectory[:9] for trajectory in trajectories])


@pytest.mark.parametrize(
    "set_index",
    [
        lambda f: f,
        lambda f: f.set_index("time"),
        lambda f: f.set_index("time", drop=False),
        lambda f: f.set_index(["run", "time"]),
        lambda f: f.set_index(pd.to_datetime(f.pop("time").to_numpy(), unit="s")),
        lambda f: f.assign(time=pd.to_timedelta(f.time, "s")),
        lambda f: f.convert_dtypes(),
        lambda f: f.astype(object),
        lambda f: f.astype({"run": "category"}),
    ],
)
def test_read_dataframe_and_parquet_with_any_index(
    set_index, frame, trajectories, tmp_path, assert_trajectories
):
    frame = set_index(frame)
    frame.to_parquet(tmp_path / "runs.parquet")
    for source in (frame, tmp_path / "runs.parquet"):
        assert_trajectories(read(source), trajectories)
        assert read(source).names == ("angle", "speed")


def test_read_sheet_below_title(frame, trajectories, tmp_path, assert_trajectories):
    path = tmp_path / "runs.XLSX"
    with pd.ExcelWriter(path, engine="openpyxl") as workbook:
        frame.to_excel(workbook, sheet_name="Trials", startrow=3, startcol=1)
        workbook.sheets["Trials"]["A1"] = "Three trials"
        frame[:3].to_excel(workbook, sheet_name="Draft")
    with pytest.raises(DataError, match="variable=: Trials, Draft"):
        read(path)
    assert_trajectories(read(path, variable="Trials"), trajectories, tolerance=1e-14)


def test_read_ignores_sheet_without_numbers(frame, trajectories, tmp_path, assert_trajectories):
    with pd.ExcelWriter(tmp_path / "runs.xlsx") as workbook:
        pd.DataFrame({"About": ["Three trials"]}).to_excel(
            workbook, sheet_name="Notes", index=False
        )
        frame.assign(time=pd.to_datetime(frame.time, unit="s")).to_excel(workbook, index=False)
    assert_trajectories(read(tmp_path / "runs.xlsx"), trajectories, tolerance=1e-14)


def test_read_uses_stored_dt_and_rejects_conflict(
    save_variables, container, block, assert_trajectories
):
    save_variables(container, {"X": block, "dt": 0.25, "seed": 3})
    assert_trajectories(read(container), block)
    with pytest.raises(DataError, match=r"file stores 0\.25"):
        read(container, dt=0.1)


def test_time_vector_sets_step_and_axis_order(
    save_variables, container, trajectories, assert_trajectories
):
    assert_trajectories(
        read(
            save_variables(container, {"t": build_times(trajectories[0]), "y": trajectories[0].T})
        ),
        trajectories[:1],
    )


def test_trajectories_share_time_vector(save_variables, container, block, assert_trajectories):
    save_variables(container, {"tspan": build_times(block[0]), "y": block})
    assert_trajectories(read(container, time="tspan"), block)


def test_equal_length_vectors_are_columns(
    save_variables, container, frame, trajectories, assert_trajectories
):
    save_variables(container, {name: frame[name].to_numpy() for name in frame})
    assert_trajectories(read(container), trajectories)


def test_label_vector_splits_array(
    save_variables, container, frame, trajectories, assert_trajectories
):
    save_variables(container, {"run": frame.run.to_numpy(), "X": np.concatenate(trajectories)})
    assert_trajectories(read(container, dt=0.25), trajectories)


def test_list_of_rows_requires_axes(trajectories, tmp_path, assert_trajectories):
    torch.save(list(torch.tensor(trajectories[0])), tmp_path / "a.pt")
    with pytest.raises(DataError, match="one trajectory or many"):
        read(tmp_path / "a.pt", dt=0.25)
    assert_trajectories(read(tmp_path / "a.pt", dt=0.25, axes="time,state"), trajectories[:1])


def test_several_arrays_require_variable(save_variables, container, block, assert_trajectories):
    save_variables(container, {"train": block[:2], "test": block[1:]})
    with pytest.raises(DataError, match=r"variable=.*train \(2, 9, 2\)"):
        read(container, dt=0.25)
    assert_trajectories(read(container, dt=0.25, variable="test"), block[1:])


def test_time_vector_of_wrong_length_raises(save_variables, container, trajectories):
    with pytest.raises(DataError, match=r"t has shape \((9,|1, 9)\)"):
        read(save_variables(container, {"t": build_times(trajectories[1]), "y": trajectories[0]}))


def test_cell_array_holds_ragged_trajectories(
    save_variables, trajectories, tmp_path, assert_trajectories
):
    path = save_variables(
        tmp_path / "a.mat",
        {"Y": build_cell_array(trajectory.T for trajectory in trajectories), "dt": 0.25},
    )
    with pytest.raises(DataError, match="axes='state,time'"):
        read(path)
    assert_trajectories(read(path, axes="state,time"), trajectories)


def test_struct_array_holds_one_trajectory_per_element(
    save_variables, trajectories, tmp_path, assert_trajectories
):
    structs = np.array(
        [(build_times(trajectory), trajectory, "ok") for trajectory in trajectories], "O,O,O"
    )
    structs.dtype.names = ("t", "x", "note")
    assert_trajectories(
        read(save_variables(tmp_path / "a.mat", {"log": {"trials": structs}})), trajectories
    )


def test_read_matlab_version_7_3(trajectories, tmp_path, assert_trajectories):
    path = tmp_path / "a.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in [
            ("dt", [[0.25]]),
            *((f"#refs#/{len(trajectory)}", trajectory.T) for trajectory in trajectories),
        ]:
            file.create_dataset(name, data=value).attrs["MATLAB_class"] = np.bytes_("double")
        references = [[file[f"#refs#/{len(trajectory)}"].ref] for trajectory in trajectories]
        file.create_dataset("Y", data=references, dtype=h5py.ref_dtype)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert_trajectories(read(path), trajectories)


@pytest.mark.parametrize("template", ["run{}", "run{}/x"])
def test_variable_pattern_reads_one_trajectory_per_match(
    save_variables, template, trajectories, tmp_path, assert_trajectories
):
    path = save_variables(
        tmp_path / "a.h5",
        {template.format(9 + index): trajectory for index, trajectory in enumerate(trajectories)},
    )
    with h5py.File(path, "a") as file:
        file.attrs["dt"] = 0.25
    with pytest.raises(DataError, match="variable="):
        read(path)
    assert_trajectories(read(path, variable=template.format("*")), trajectories)


def test_tensor_list_holds_ragged_trajectories(trajectories, tmp_path, assert_trajectories):
    torch.save(
        [torch.tensor(trajectory, requires_grad=True) for trajectory in trajectories],
        tmp_path / "a.pt",
    )
    assert_trajectories(read(tmp_path / "a.pt", dt=0.25), trajectories)


def test_structured_array_is_table(frame, trajectories, tmp_path, assert_trajectories):
    np.save(tmp_path / "a.npy", frame.to_records(index=False))
    assert_trajectories(read(tmp_path / "a.npy"), trajectories)


def test_axes_reorder_merge_and_select(block, tmp_path, assert_trajectories):
    path = tmp_path / "a.npy"
    np.save(path, block)
    assert_trajectories(read(path, dt=0.25), block)
    assert_trajectories(read(path, dt=0.25, axes="state,time,0"), [block[..., 0].T])
    assert_trajectories(read(path, dt=0.25, axes=["state", "time", "state"]), [np.hstack(block)])
    assert_trajectories(read(path, dt=0.25, axes="state time run"), block.T)
    for axes in ("time,state", "time,time,state", "run,time,2", "run,time,sensor"):
        with pytest.raises(DataError, match=r"shape \(3, 9, 2\).*axes="):
            read(path, dt=0.25, axes=axes)


def test_time_column_in_array_is_not_state(trajectories, tmp_path, assert_trajectories):
    np.save(tmp_path / "a.npy", np.column_stack([build_times(trajectories[0]), trajectories[0]]))
    with pytest.warns(DataWarning, match="column 0 as the time"):
        assert_trajectories(read(tmp_path / "a.npy"), trajectories[:1])
    assert read(tmp_path / "a.npy", time=False, dt=0.25).dimension == 3


def test_large_npy_is_memory_mapped(block, tmp_path, monkeypatch, assert_trajectories):
    monkeypatch.setattr(containers, "MIN_MAPPED_BYTES", 0)
    np.save(tmp_path / "a.npy", block)
    data = read(tmp_path / "a.npy", dt=0.25)
    assert_trajectories(data, block)
    np.load(tmp_path / "a.npy", mmap_mode="r+")[0, 0, 0] = 42
    assert data.runs[0][0, 0] == 42


def test_directory_gives_one_trajectory_per_file(
    frame, trajectories, tmp_path, assert_trajectories
):
    directory = tmp_path / "batch [1]"
    directory.mkdir()
    for label, rows in frame.groupby("run"):
        columns = ["time", "speed", "angle"] if label else ["time", "angle", "speed"]
        rows[columns].to_csv(directory / f"run{9 + label}.csv", index=False, sep=",;\t"[label])
    (directory / "._run9.csv").write_bytes(b"\xff")
    assert_trajectories(read(directory), trajectories)
    assert_trajectories(
        read(tmp_path / "*" / "run1*.csv", states=["angle", "speed"]), trajectories[1:]
    )
    frame[["time", "angle"]].to_csv(directory / "other.csv", index=False)
    with pytest.raises(DataError, match=r"other\.csv has columns time, angle"):
        read(directory)


@pytest.mark.parametrize("name", ["absent.csv", "*.csv", "."])
def test_missing_file_raises(name, tmp_path):
    with pytest.raises(DataError, match="no data file at"):
        read(tmp_path / name)


@pytest.mark.parametrize("suffix", ["npy", "npz", "pt", "mat", "h5", "xlsx", "parquet", "nc"])
def test_damaged_file_raises(suffix, tmp_path):
    (tmp_path / f"a.{suffix}").write_text("time,x\n0,1\n")
    with pytest.raises(DataError, match="damaged"):
        read(tmp_path / f"a.{suffix}")


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("suffix", ["npy", "pt"])
def test_pickled_objects_are_never_loaded(suffix, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / f"a.{suffix}").write_bytes(pickle.dumps(FileCreator()))
    with pytest.raises(DataError, match="pickled"):
        read(tmp_path / f"a.{suffix}", dt=1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("suffix", "module"),
    [("xlsx", "openpyxl"), ("parquet", "pyarrow"), ("h5", "h5py"), ("nc", "xarray")],
)
def test_missing_extra_error_names_install_command(suffix, module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / f"a.{suffix}").touch()
    with pytest.raises(DataError, match=f"pip install {module}"):
        read(tmp_path / f"a.{suffix}")


def save_matlab_7_3(path, variables):
    def write_value(group, name, value):
        if value.dtype != object:
            dataset = group.create_dataset(name, data=value.T)
        else:
            cells = group.file.require_group("#refs#")
            references = [write_value(cells, str(len(cells)), cell).ref for cell in value.T.flat]
            dataset = group.create_dataset(name, value.T.shape, h5py.ref_dtype, references)
        dataset.attrs["MATLAB_class"] = np.bytes_("cell" if value.dtype == object else "double")
        return dataset

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            write_value(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


@pytest.fixture(params=["v5", "v7.3"])
def save_matlab(request, tmp_path, save_variables):
    save = save_variables if request.param == "v5" else save_matlab_7_3
    return lambda **variables: save(tmp_path / "a.mat", variables)


def build_cell_grid(rows):
    cells = [np.atleast_2d(cell) for row in rows for cell in row]
    return np.fromiter(cells, object).reshape(len(rows), -1)


@pytest.mark.parametrize("axes", [None, "run,time,state"])
@pytest.mark.parametrize("shape", [(100, 20, 1), (1, 100, 2), (1, 100, 1)])
def test_matlab_singleton_axes_are_preserved(shape, axes, save_matlab, assert_trajectories):
    values = np.random.default_rng(0).normal(size=shape)
    assert_trajectories(read(save_matlab(X=values), dt=0.25, axes=axes), values)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1, 9), None), ((9, 1), None), ((1, 1, 9), None), ((1, 9), "state,time"), ((9, 1), "time")],
)
def test_matlab_vector_is_one_state(shape, axes, block, save_matlab, assert_trajectories):
    path = save_matlab(X=block[0, :, 0].reshape(shape))
    assert_trajectories(read(path, dt=0.25, axes=axes), block[:1, :, 0])


def test_cell_array_of_scalars_keeps_shape(save_matlab, assert_trajectories):
    values = np.random.default_rng(0).normal(size=(60, 2))
    assert_trajectories(read(save_matlab(C=build_cell_grid(values)), dt=0.25), [values])


@pytest.mark.parametrize("variable", [None, "log"])
def test_struct_array_of_scalars_is_table(
    save_variables, variable, frame, trajectories, tmp_path, assert_trajectories
):
    structs = frame.to_records(index=False).astype([(name, object) for name in frame])
    data = read(save_variables(tmp_path / "a.mat", {"log": structs}), variable=variable)
    assert_trajectories(data, trajectories)
    assert data.names == ("angle", "speed")


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("columns", [slice(1), slice(2)])
def test_ssmlearn_cell_rows_give_trajectories_and_dt(
    count, columns, trajectories, save_matlab, assert_trajectories
):
    expected = [trajectory[:, columns] for trajectory in trajectories[:count]]
    cells = build_cell_grid([(build_times(item), item.T) for item in expected])
    assert_trajectories(read(save_matlab(xData=cells)), expected)
    path = save_matlab(xData=cells, yData=cells[::-1], t=np.arange(4.0)[None])
    assert_trajectories(read(path, variable="xData"), expected)


def test_ssmlearn_square_states_have_time_last(block, save_matlab, assert_trajectories):
    cells = build_cell_grid([(build_times(item), item.T) for item in block[:, :2]])
    assert_trajectories(read(save_matlab(xData=cells)), block[:, :2])


def test_cell_array_of_two_vectors_holds_two_trajectories(save_matlab, assert_trajectories):
    growth = [[1.0, 2, 4, 8], [3.0, 6, 12, 24]]
    assert_trajectories(read(save_matlab(Y=build_cell_grid([growth])), dt=0.25), growth)


def test_unselected_id_vector_is_not_state(save_variables, container, trajectories):
    variables = {"X": trajectories[0], "Id": np.arange(12) ** 2 % 7, "dt": 0.25}
    with pytest.warns(DataWarning, match="Ignored the columns 'Id'"):
        assert read(save_variables(container, variables), variable="X").dimension == 2
    assert read(container, variable="Id").runs[0][:4, 0].tolist() == [0, 1, 4, 2]


@pytest.mark.parametrize("suffix", ["npz", "mat", "h5", "nc"])
def test_reading_one_variable_does_not_load_others(
    save_variables, suffix, block, tmp_path, assert_trajectories
):
    path, large = tmp_path / f"a.{suffix}", np.ones((2000, 2000))
    if suffix == "nc":
        xr.Dataset(
            {"X": (("run", "time", "state"), block), "large": (("a", "b"), large)}
        ).to_netcdf(path)
    else:
        save_variables(path, {"X": block, "large": large})
    read(path, variable="X", dt=0.25)  # Imports allocate too.
    tracemalloc.start()
    data = read(path, variable="X", dt=0.25)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_trajectories(data, block)
    assert peak_bytes < large.nbytes / 10


@pytest.mark.skipif(sys.platform != "linux", reason="Reads the resident memory from /proc.")
def test_reading_one_tensor_does_not_load_others(
    save_variables, block, tmp_path, monkeypatch, assert_trajectories
):
    def get_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    def load_and_retain(*arguments, load=torch.load, **options):
        retained.append(load(*arguments, **options))
        return retained[-1]

    retained, large = [], np.ones((2500, 2500))
    path = save_variables(tmp_path / "a.pt", {"X": block, "large": large})
    monkeypatch.setattr(torch, "load", load_and_retain)
    initial_bytes = get_resident_bytes()
    assert_trajectories(read(path, variable="X", dt=0.25), block)
    assert len(retained) == 1
    assert get_resident_bytes() - initial_bytes < large.nbytes / 4


@pytest.mark.parametrize("variable", [None, "X"])
def test_hdf5_nodes_without_values_are_ignored(variable, block, tmp_path, assert_trajectories):
    with h5py.File(tmp_path / "a.hdf", "w") as file:
        file["X"], file["datatype"], file["text"] = block, np.dtype("f4"), ["a", "b"]
        file["broken"], file["loop"] = h5py.SoftLink("/absent"), h5py.SoftLink("/loop")
        file["external"], file["null"] = h5py.ExternalLink("absent.h5", "/"), h5py.Empty("f8")
        file["group/root"] = file
        if variable:
            file.create_dataset("terabytes", (10**6, 10**6), "f8", chunks=(100, 100))
    assert_trajectories(read(tmp_path / "a.hdf", dt=0.25, variable=variable), block)


def test_hdf5_variable_length_rows_are_trajectories(trajectories, tmp_path, assert_trajectories):
    expected = [trajectory[:, 0].copy() for trajectory in trajectories]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("X", data=build_cell_array(expected), dtype=h5py.vlen_dtype(float))
    assert_trajectories(read(tmp_path / "a.h5", dt=0.25), expected)


def test_pickled_npz_member_fails_only_if_selected(
    block, trajectories, tmp_path, assert_trajectories
):
    path = tmp_path / "a.npz"
    np.savez(path, X=block, settings={"gain": 2}, ragged=build_cell_array(trajectories))
    assert_trajectories(read(path, dt=0.25, variable="X"), block)
    with pytest.raises(DataError, match="holds pickled objects"):
        read(path, dt=0.25, variable="ragged")


def test_hdf4_file_is_not_called_damaged(tmp_path):
    (tmp_path / "a.hdf").write_bytes(b"\x0e\x03\x13\x01" + bytes(100))
    with pytest.raises(DataError, match="HDF4 format"):
        read(tmp_path / "a.hdf")


def test_read_macro_enabled_workbook(frame, trajectories, tmp_path, assert_trajectories):
    frame.to_excel(tmp_path / "a.xlsm", index=False, engine="openpyxl")
    assert_trajectories(read(tmp_path / "a.xlsm"), trajectories, tolerance=1e-14)


def test_read_partitioned_parquet_directory(frame, trajectories, tmp_path, assert_trajectories):
    frame.assign(run=frame.run + 9).to_parquet(tmp_path / "a.parquet", partition_cols=["run"])
    data = read(tmp_path / "a.parquet")
    assert_trajectories(data, trajectories)
    assert data.origins == ("9", "10", "11")


@pytest.mark.parametrize(
    "pattern", ["run [1]/*.csv", "run [1]/a [x]*.csv", "run [1]/*[0-2].csv", "* [1]/*"]
)
def test_brackets_in_existing_paths_are_literal(
    pattern, frame, trajectories, tmp_path, assert_trajectories
):
    (tmp_path / "run [1]").mkdir()
    for label, rows in frame.groupby("run"):
        rows.to_csv(tmp_path / "run [1]" / f"a [x]{label}.csv", index=False)
    assert_trajectories(read(tmp_path / pattern), trajectories)


def test_matlab_7_3_struct_array_holds_one_trajectory_per_element(
    trajectories, tmp_path, assert_trajectories
):
    fields = {"x": trajectories, "dt": [0.25] * 3, "mass": [1.0, 2.0, 3.0]}
    cells = {name: build_cell_grid([values]) for name, values in fields.items()}
    path = save_matlab_7_3(tmp_path / "a.mat", {f"log/{name}": cells[name] for name in cells})
    with h5py.File(path, "a") as file:
        for field in file["log"].values():
            del field.attrs["MATLAB_class"]
    assert_trajectories(read(path), trajectories)


def test_cell_array_of_two_time_vectors_is_time(block, save_matlab, assert_trajectories):
    cells, times = build_cell_grid([block[:2]]), build_cell_grid([[build_times(block[0])] * 2])
    assert_trajectories(read(save_matlab(X=cells, t=times)), block[:2])


def test_merged_label_cells_apply_to_all_their_rows(
    frame, trajectories, tmp_path, assert_trajectories
):
    frame.set_index(["run", "time"]).to_excel(tmp_path / "a.xlsx", merge_cells=True)
    assert_trajectories(read(tmp_path / "a.xlsx"), trajectories, tolerance=1e-14)
    assert read(tmp_path / "a.xlsx", window=(1, None)).origins == ("0", "1", "2")


def test_vector_field_of_structured_array_gives_states(block, tmp_path, assert_trajectories):
    records = np.zeros(9, [("time", float), ("q", float, 2)])
    records["time"], records["q"] = build_times(block[0]), block[0]
    np.save(tmp_path / "a.npy", records)
    data = read(tmp_path / "a.npy")
    assert_trajectories(data, block[:1])
    assert data.names == ("q[0]", "q[1]")
