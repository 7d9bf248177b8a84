import pandas as pd
import pytest

import pkfilter as pk


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-01-31", "2024-02-01"),
        ("2024/1/31", "2024/2/1"),
        ("31.01.2024", "01.02.2024"),
        ("1/31/2024", "2/1/2024"),
        ("1/31/24", "2/1/24"),
        ("31-Jan-24", "01-Feb-24"),
        ("31JAN2024", "01FEB2024"),
        ('"January 31, 2024"', '"February 1, 2024"'),
        ("20240131", "20240201"),
        ("45322", "45323"),
    ],
)
def test_date_spellings(read, first, second):
    table = read(f"ID,DATE,TIME / 1,{first},8:00 / 1,{second},2:30 PM / 2,{second},12:00 am")
    assert table.time.tolist() == [0, 30.5, 0]
    assert table.covariates.empty


def test_dates_that_read_two_ways_need_an_order(read):
    text = "ID,DATE,TIME / 1,01/02/2024,8:00 / 1,02/02/2024,8:00"
    with pytest.raises(pk.DataError, match=r"line 3.*date_order="):
        read(text)
    assert read(text, date_order="dmy").time[1] == 24
    assert read(text, date_order="mdy").time[1] == 31 * 24
    assert read(text.replace("DATE", "DAT1")).time[1] == 24


def test_clock_times_without_dates_are_hours(read):
    assert read("ID,TIME / 1,-0:15 / 1,0:30 / 1,25:00:36").time.tolist() == [-0.25, 0.5, 25.01]


@pytest.mark.parametrize("name", ["DAY", "visit_date"])
def test_clock_times_find_their_days(read, name):
    first, second = ("1", "3") if name == "DAY" else ("2024-02-28", "2024-03-01")
    assert read(f"ID,{name},TIME / 1,{first},8:00 / 1,{second},9:00").time.tolist() == [0, 49]


def test_time_types_of_a_frame_and_a_change_to_summer_time():
    moments = pd.to_datetime(["2024-03-30 12:00", "2024-03-31 12:00"])
    for times, hours in ((moments, 24), (moments.tz_localize("Europe/Paris"), 23), (moments - moments[0], 24)):
        assert pk.read_data(pd.DataFrame({"ID": 1, "TIME": times})).time.tolist() == [0, hours]


def test_numeric_times_beside_dates(read):
    text = "ID,DATE,TIME / 1,2024-01-31,8 / 1,2024-02-01,9"
    with pytest.raises(pk.DataError, match="hour of that day"):
        read(text)
    assert read(text, {"DATE": "DATE"}).time.tolist() == [0, 25]
    ignored = read(text, {"DATE": None})
    assert ignored.time.tolist() == [8, 9]
    assert pk.read_data(ignored.to_frame()) == ignored
    assert read(text.replace(",9", ",33")).time.tolist() == [8, 33]


def test_a_date_beside_full_date_times_is_not_needed(read):
    table = read("ID,DATE,TIME / 1,2024-01-31,2024-01-31 22:00 / 1,2024-02-01,2024-02-01 01:00")
    assert pk.read_data(table.to_frame()).time.tolist() == [0, 3]


def test_serial_dates_are_not_taken_for_elapsed_times(read):
    text = "ID,TIME / 1,45322.25 / 1,45323.5"
    with pytest.raises(pk.DataError, match="serial dates"):
        read(text)
    assert read(text, {"DATE": "TIME"}).time.tolist() == [0, 30]
    assert read(text, {"DATE": None}).time[0] == 45322.25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ID,TIME / 1,8:00 / 1,9:00 / 1,9.5", "not a clock time: line 4"),
        ("ID,DATE,TIME / 1,2024-02-28,8:00 / 1,2024-02-30,8:00", "not a date: line 3"),
        ("ID,DATE,TIME / 1,2024-02-28,8:00 / 1,.,9:00", "DATE is missing: line 3"),
        ("ID,DAY,TIME / 1,1,0:00 / 1,2,26:00", "not a time of day: line 3"),
        ("ID,born,seen,TIME / 1,1970-01-01,2024-01-01,8:00", "born and seen could each date"),
    ],
)
def test_bad_times(read, text, message):
    with pytest.raises(pk.DataError, match=message):
        read(text)
