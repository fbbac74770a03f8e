"""xarray objects and netCDF files."""

import numpy as np
import pytest
import xarray as xr

from deepkoop.exceptions import DataError, DataWarning
from deepkoop.io.reading import read

VALUES = np.random.default_rng(0).normal(size=(3, 6, 2))
TIMES = 0.25 * np.arange(6)


@pytest.fixture
def array():
    coordinates = {"run": ["a", "b", "c"], "time": TIMES, "state": ["angle", "speed"]}
    return xr.DataArray(VALUES, coordinates, ("run", "time", "state"), name="x")


@pytest.mark.parametrize("order", [("run", "time", "state"), ("state", "time", "run")])
@pytest.mark.parametrize("file_format", [None, "NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("dimension", [None, "state"])
def test_dimensions_get_roles_by_name(
    order, file_format, dimension, array, tmp_path, assert_trajectories
):
    source = array.transpose(*order)
    source = source.to_dataset(dimension) if dimension else source
    if file_format:
        source.to_netcdf(tmp_path / "a.nc", format=file_format)
    data = read(tmp_path / "a.nc" if file_format else source)
    assert_trajectories(data, VALUES)
    assert (data.names, data.origins) == (("angle", "speed"), ("a", "b", "c"))


def test_unknown_leading_dimension_requires_run(array, assert_trajectories):
    array = array.rename(run="subject")
    with pytest.raises(DataError, match="run='subject'"):
        read(array)
    assert_trajectories(read(array, run="subject"), VALUES)
    assert_trajectories(read(array.drop_vars("subject"), run="subject"), VALUES)
    assert_trajectories(read(array, run=False), [np.hstack(VALUES)])
    assert_trajectories(read(array, axes="run,time,1"), VALUES[..., 1])


def test_unknown_time_dimension_requires_time(array, assert_trajectories):
    array = array.rename(time="tau")
    with pytest.raises(DataError, match="time="):
        read(array, dt=0.25)
    assert_trajectories(read(array, time="tau"), VALUES)


def test_unlabeled_array_uses_default_axes_and_stored_dt(assert_trajectories):
    assert_trajectories(read(xr.DataArray(VALUES, attrs={"dt": 0.25})), VALUES)


@pytest.mark.parametrize(
    ("attributes", "dt"),
    [
        ({"units": "hours since 2020-01-01"}, 900),
        ({"units": "hours since 0001-01-01", "calendar": "noleap"}, 900),
        ({"units": "months since 2020-01-01"}, 0.25),
        ({"units": "days"}, 0.25),
    ],
)
def test_netcdf_dates_count_seconds(attributes, dt, array, tmp_path, assert_trajectories):
    array["time"].attrs = attributes
    array.to_netcdf(tmp_path / "a.nc")
    assert_trajectories(read(tmp_path / "a.nc"), VALUES, dt=dt)


def test_variable_without_time_is_ignored_with_warning(array, assert_trajectories):
    dataset = array.to_dataset("state").assign(mass=("run", [1, 2, 3]))
    with pytest.warns(DataWarning, match="mass"):
        assert_trajectories(read(dataset), VALUES)
    assert_trajectories(read(dataset, variable="speed"), VALUES[..., 1])
    with pytest.raises(DataError, match="variable=: angle, speed, mass"):
        read(dataset, variable="sped")


def test_long_format_dataset_is_split_by_label(frame, trajectories, assert_trajectories):
    dataset = frame.to_xarray()
    assert_trajectories(read(dataset), trajectories)
    assert read(dataset, variable="angle").origins == ("0", "1", "2")


def test_netcdf_group_is_selected_by_path(array, tmp_path, assert_trajectories):
    array.to_netcdf(tmp_path / "a.nc", group="lab/day1")
    with pytest.raises(DataError, match="variable=: lab/day1/x"):
        read(tmp_path / "a.nc")
    assert_trajectories(read(tmp_path / "a.nc", variable="lab/day1/x"), VALUES)


def test_variables_along_different_dimensions_raise():
    with pytest.raises(DataError, match="b lacks the time dimension"):
        read(xr.Dataset({"a": ("k", VALUES[0, :, 0]), "b": ("j", VALUES[0, :4, 1])}), dt=1)


def test_dimension_of_dates_takes_priority_over_variable_named_t(assert_trajectories):
    dates = np.datetime64("2024-01-01") + np.arange(6) * np.timedelta64(1, "h")
    dataset = xr.Dataset({"u": ("valid", VALUES[0, :, 0])}, {"valid": dates})
    dataset["t"] = "valid", VALUES[0, :, 1]
    assert_trajectories(read(dataset), VALUES[:1], dt=3600)
