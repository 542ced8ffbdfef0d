import random
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from fedsim.errors import InputError
from fedsim.io.times import read_durations, read_times
from fedsim.io.user_table import UserTable

NIGHT = datetime(2024, 3, 13, 22, tzinfo=UTC).timestamp()


def table(**columns):
    return UserTable(Path("log.csv"), {name: pa.chunked_array([cells]) for name, cells in columns.items()})


def times(*cells, **options):
    return read_times(table(time=list(cells)), ["time"], **options)[0][0].tolist()


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y-%m-%d %H:%M:%S,%f",
        "%Y/%m/%d %I:%M:%S %p",
        "%Y.%m.%d_%H.%M.%S",
        "%Y-%m-%d_%H-%M-%S",
        "%Y:%m:%d %H:%M:%S",
        "%Y%m%dT%H%M%SZ",
        "%Y%m%d %H%M%S",
        "%Y-%m-%dT%H%M%SZ",
        "%Y%m%d %H:%M:%S",
        "%Y%m%d%H%M%S",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%y, %I:%M:%S\u202f%p",
        "%d.%m.%Y %H.%M.%S",
        "%a %d-%m-%Y %H:%M:%S",
        "%H:%M:%S %d/%m/%Y",
        "%d-%b-%y %I.%M.%S.%f %p",
        "%Y-%b-%d %H:%M:%S",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S UTC %Y",
        "%a %b %d %H:%M:%S %Y",
        "%B %d, %Y at %I:%M:%S %p",
        "%b %d, %Y @ %H:%M:%S.%f",
    ],
)
@pytest.mark.parametrize("padded", [True, False])
def test_dates_in_any_spelling_are_those_that_were_written(form, padded):
    draws = random.Random(form)
    moments = [datetime(2024, 1, 13, hour, tzinfo=UTC) for hour in (0, 12)]
    moments += [moments[0] + timedelta(seconds=draws.uniform(0, 4e7)) for _ in range(100)]
    moments = [moment if "%f" in form else moment.replace(microsecond=0) for moment in moments]
    if not padded and "%m%d" not in form and "%Y:" not in form and "%H%M" not in form:
        form = form.replace("%d", "%-d").replace("%m", "%-m").replace("%H", "%-H").replace("%I", "%-I")
    assert times(*(moment.strftime(form) for moment in moments)) == [moment.timestamp() for moment in moments]


@pytest.mark.parametrize(
    ("cell", "hours_ahead"),
    [
        ("2024-03-13 22:00:00 UTC+08:00", 8),
        ("2024-03-13 10:00 PM GMT+8", 8),
        ("2024-03-13 22:00 (UTC-03:30)", -3.5),
        ("2024-03-13T22:00:00+0545", 5.75),
        ("2024-03-13 22:00:00-05", -5),
        ("2024-03-13 22:00:00 +0800 CST", 8),
        ("2024-03-13T22:00+01:00[Europe/Paris]", 1),
        ("Wed Mar 13 2024 22:00:00 GMT+0800 (China Standard Time)", 8),
        ("2024-03-13 22:00:00 America/New_York", -4),
        ("2024-03-13 22:00:00 CDT", -5),
        ("2024-03-13 22:00:00 CET", 1),
        ("2024-03-13 22:00:00 JST", 9),
        ("13 March 2024 10 PM", 0),
        ("2024-03-13 10:00 p.m.", 0),
        ("2024-03-13 10 PM UTC+08:00", 8),
        ("2024-03-13T22+08:00", 8),
    ],
)
def test_zones_in_cells(cell, hours_ahead):
    assert times(cell) == [NIGHT - 3600 * hours_ahead]


def test_time_zone_settles_an_abbreviation():
    assert times("2024-03-13 22:00 CST", time_zone="Asia/Shanghai") == [NIGHT - 8 * 3600]
    assert times("2024-03-13 22:00 CST", "2024-03-13 22:00 CDT") == [NIGHT + 6 * 3600, NIGHT + 5 * 3600]


@pytest.mark.parametrize(
    "place",
    ["Europe/Berlin", "America/St_Johns", "Australia/Lord_Howe", "America/Santiago", "America/Havana"],
)
def test_a_year_of_local_times_through_both_changes_of_the_clock(place):
    seconds = NIGHT + np.arange(0, 365 * 86_400, 1013)
    cells = [datetime.fromtimestamp(second, ZoneInfo(place)).strftime("%F %T") for second in seconds]
    log = table(time=cells)
    np.testing.assert_array_equal(read_times(log, ["time"], time_zone=place)[0][0], seconds)
    assert place in log.reading.clock
    assert "repeats in autumn" in log.notes[0]


def test_an_end_in_the_repeated_hour_follows_its_start():
    log = table(start=["2024-10-27 02:50"], end=["2024-10-27 02:10"])
    (start, end), _ = read_times(log, ["start", "end"], time_zone="Europe/Berlin")
    assert end - start == 20 * 60


def test_a_date_and_a_time_in_two_columns():
    log = table(date=["13/03/2024", "13/03/2024"], start=["10:00 PM", ""], end=["06:00", "07:00"])
    (start, end), dated = read_times(log, [("date", "start"), ("date", "end")])
    np.testing.assert_array_equal(start, [NIGHT, np.nan])
    assert dated and end[0] == NIGHT + 8 * 3600


def test_a_night_in_which_the_clocks_change_has_its_true_length():
    log = table(date=["2024-03-30", "2024-10-26", "2024-10-27"], start=["22:00"] * 3, end=["06:00"] * 3)
    (start, end), _ = read_times(log, [("date", "start"), ("date", "end")], time_zone="Europe/Berlin")
    assert ((end - start) / 3600).tolist() == [7, 9, 8]


def test_a_date_alone_is_its_own_midnight_beside_a_later_time():
    log = table(date=["2024-03-13"], start=["22:00"])
    (start, end), _ = read_times(log, [("date", "start"), "date"])
    assert (start[0], end[0]) == (NIGHT, NIGHT - 22 * 3600)


def test_serial_dates_are_in_the_users_zone():
    found = times("45365.25", "", unit=86_400, time_zone="Asia/Shanghai")  # 06:00 on 14 March 2024
    np.testing.assert_array_equal(found, [NIGHT, np.nan])


@pytest.mark.parametrize(
    "cell",
    ["", "NULL", "2024-02-30 10:00", "2024-13-01 10:00", "2024-03-13 25:00", "2024-03-13 10:61", "May 2024"],
)
def test_a_cell_that_is_no_moment_is_never_a_number(cell):
    np.testing.assert_array_equal(times(*["13 Mar 2024 22:00"] * 2, cell), [NIGHT, NIGHT, np.nan])


def test_the_year_9999_keeps_its_value():
    found = times("2024-03-13 23:00 +01:00", "9999-12-31 23:59:59")
    assert found == [NIGHT, datetime.max.replace(tzinfo=UTC, microsecond=0).timestamp()]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["03/01/2024 10:00"], "ambiguous.*day_first"),
        (["13/01/2024", "01/14/2024"], "has the day first, but"),
        (["2024-03-13 22:00 CST"], r"may mean .*UTC\+08:00.*time_zone"),
        (["2024-03-13 22:00 IST"], "may mean .*time_zone"),
        (["2024-03-13 22:00 XYZ"], "is not known"),
        (["2024-03-13 22:00 +02:00", "2024-03-13 23:00"], "has none; set time_zone"),
        (["24-03-13 10:00", "24-03-14 10:00"], "may have the year first.*2020-01-31"),
        (["20240313", "20240314"], "seconds or a date.*time_unit"),
        (["45364.5", "45364.75"], "serial date.*time_unit"),
    ],
)
def test_two_readings_are_a_question(cells, message):
    with pytest.raises(InputError, match=message):
        times(*cells)


def test_the_unit_of_epoch_times_is_reported():
    log = table(time=[str(int(NIGHT) * 1000)])
    assert read_times(log, ["time"])[0][0] == [NIGHT]
    assert (log.reading.units, log.reading.time_unit) == ({"time": "ms"}, 1e-3)


def test_durations():
    cells = ["5400", "01:30:00", "0 days 01:30:00", "PT1H30M", "90 min", "1h 30m", "1.5 hours", "90 mins"]
    assert read_durations(table(length=cells), "length").tolist() == [5400] * len(cells)
    cells = ["36:00:00", "1 day, 12:00:00", "1.5d", "1,5 h", "P1M", ""]
    np.testing.assert_array_equal(read_durations(table(length=cells), "length"), [129_600] * 3 + [np.nan] * 3)
    assert [read_durations(table(length=["1:30"]), "length", unit)[0] for unit in (60, 3600)] == [90, 5400]
    with pytest.raises(InputError, match=r"hours and minutes.*time_unit"):
        read_durations(table(length=["1:30"]), "length")
