"""What the dosing and observation columns mean, and the order of the rows."""

import numpy as np
import pandas as pd
import pytest

import pkfilter as pk


def test_evid_is_inferred_and_filler_is_not_observed(read):
    table = read("ID,TIME,DV,AMT,MDV / 1,0,0,100,1 / 1,1,5,0,0 / 1,2,.,.,0 / 1,3,haemolysed,.,1")
    assert table.evid.tolist() == [1, 0, 0, 0]
    assert table.observed.tolist() == [False, True, False, False]
    assert np.isnan(table.dv[~table.observed]).all()


def test_dosing_columns(read):
    table = read(
        "ID,TIME,AMT,RATE,DUR,II,ADDL,SS,CMT / 1,0,0,5,.,.,.,1,2.0 / 1,1,10,-2,.,12,3,2,gut / "
        "1,2,10,5,2,.,.,.,0 / 1,3,10,.,4,.,.,.,10"
    )
    assert (table.evid.tolist(), table.n_doses) == ([1, 1, 1, 1], 7)
    assert (table.rate.tolist(), table.dur.tolist()) == ([5, -2, 5, 0], [0, 0, 0, 4])
    assert (table.cmt.categories.tolist(), table.cmt.codes.tolist()) == (["2", "10", "gut"], [0, 2, -1, 1])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"AMT": -1}, "AMT is negative"),
        ({"AMT": np.inf}, "infinite"),
        ({"AMT": np.nan}, "no amount"),
        ({"EVID": 0}, "EVID is not a dose"),
        ({"EVID": 5}, "EVID has an unknown code"),
        ({"EVID": 0, "AMT": 0, "RATE": 5}, "RATE is given on a row that is not a dose"),
        ({"RATE": -3}, "RATE has an unknown code"),
        ({"RATE": 10, "DUR": 1}, "disagree"),
        ({"ADDL": 2}, "no interval"),
        ({"SS": 1}, "no interval"),
        ({"SS": 3, "II": 12}, "SS has an unknown code"),
        ({"ADDL": 1.5, "II": 12}, "whole number"),
        ({"ADDL": 1e30, "II": 12}, "limit of 100,000"),
        ({"AMT": 0, "RATE": 1, "SS": 1, "ADDL": 1, "II": 1}, "cannot repeat"),
        ({"CMT": -2}, "not a compartment"),
        ({"DV": 3, "MDV": 0}, "both a dose"),
        ({"ID": np.nan}, "ID is missing"),
        ({"EVID": 0, "AMT": 0, "DURATION": 5}, "may not be the length of an infusion"),
        ({"EVID": 0, "AMT": 0, "DV": -99}, "code for no value"),
        ({"EVID": 0, "AMT": 0, "DV": "BLQ"}, "limit is not given"),
        ({"EVID": 0, "AMT": 0, "DV": 0, "BLQ": 1}, "limit is not given"),
        ({"EVID": 0, "AMT": 0, "DV": "<1", "CENS": -1}, "opposite"),
        ({"EVID": 0, "AMT": 0, "DV": 1, "CENS": 1, "LIMIT": 1}, "wrong side"),
    ],
)
def test_rows_with_no_meaning_are_refused(cells, message):
    with pytest.raises(pk.DataError, match=f"(?s)Cannot read 1 row of the data frame.*{message}"):
        pk.read_data(pd.DataFrame([{"ID": 1, "TIME": 0, "EVID": 1, "AMT": 100} | cells]))


def test_all_bad_rows_are_listed_at_once(read):
    with pytest.raises(pk.DataError) as caught:
        read("ID,TIME,DV,AMT / 1,0,.,-5 / 1,x,1,. / 1,3,ND,. / 1,4,ND,. / 1,5 / 1,6,1,. / 1,2,1,.")
    message = str(caught.value)
    assert message.startswith("Cannot read 6 lines of study.csv")
    for part in (
        "line 2 (-5)",
        "line 3 ('x')",
        "line 4 ('ND'), line 5 ('ND')",
        "line 6",
        "backward with no reset: line 8",
    ):
        assert part in message


def test_total_doses_are_limited():
    with pytest.raises(pk.DataError, match="limit is 10,000,000"):
        pk.read_data(pd.DataFrame({"ID": range(101), "TIME": 0, "AMT": 1, "II": 1, "ADDL": 100_000}))


def test_words_for_no_value(read):
    assert read("ID,TIME,DV / 1,1,ND / 1,2,-99 / 1,3,1", missing=["nd", -99]).observed.tolist() == [False, False, True]
    assert read("ID,TIME,DV / 1,2,-99.0 / 1,3,1", missing=-99).n_observations == 1


def test_censoring_in_dv(read):
    table = read("ID,TIME,DV,LLOQ / 1,1,<0.05,. / 1,2,> 20,. / 1,3,blq,0.2 / 1,4,<LLOQ,. / 1,5,3,0.2", lloq=0.1)
    assert (table.cens.tolist(), table.dv.tolist()) == ([1, -1, 1, 1, 0], [0.05, 20, 0.2, 0.1, 3])
    assert pk.read_data(table.to_frame()) == table


def test_a_blq_column_stands_in_for_cens(read):
    text = "ID,TIME,DV,BLQ,LOQ / 1,1,0,1,0.5 / 1,2,3,0,0.5"
    assert (read(text).cens.tolist(), read(text).dv.tolist()) == ([1, 0], [0.5, 3])
    assert read(text, {"CENS": None}).dv.tolist() == [0, 3]


def test_limit_counts_on_censored_rows_only(read):
    table = read("ID,TIME,DV,CENS,LIMIT / 1,1,2,1,0 / 1,2,5,0,0 / 1,3,9,-1,10 / 1,4,2,1,-inf")
    np.testing.assert_array_equal(table.limit, [0, np.nan, 10, np.nan])


def test_pmetrics_codes(read):
    text = "POPDATA DEC_11 / #ID,EVID,TIME,DUR,DOSE,ADDL,II,INPUT,OUT,OUTEQ"
    text += " / 1,1,0,0.5,9,-1,8,1,.,. / 1,0,1,.,.,.,.,.,-99,1"
    table = read(text)
    assert (table.ss[0], table.addl[0], table.dur[0], table.n_observations) == (1, 0, 0.5, 0)
    assert table.cmt.isna().all()
    assert pk.read_data(table.to_frame()) == table
    assert read(text + " / 1,1,2,0,9,.,.,2,.,.").cmt.codes.tolist() == [0, -1, 1]


def test_a_stacked_table_is_merged_by_time(read):
    table = read("ID,TIME,AMT,DV,DVID / 2,0,9,.,. / 2,12,9,.,. / 1,0,9,.,. / 2,1,.,5,pk / 2,12,.,4,pk / 2,0,.,7,pd")
    assert table.subjects.tolist() == [2, 1]
    assert table.time.tolist() == [0, 0, 1, 12, 12, 0]
    assert table.position.tolist() == [0, 5, 3, 1, 4, 2]


@pytest.mark.parametrize(
    ("rows", "order"),
    [
        ("0,1 24,0 0,4 1,0", [0, 1, 2, 3]),  # the clock restarts
        ("0,1 50,4 1,0 60,0", [0, 2, 1, 3]),  # stacked, on one clock
        ("0,1 24,0 0,4 12,1 1,0", [0, 1, 2, 4, 3]),  # stacked within an occasion
        ("0,0 0,1 0,0", [0, 1, 2]),
        ("0,1 2,0 1,0", None),
        ("0,1 24,0 0,1 30,0", None),  # an unmarked occasion
        ("0,1 24,0 10,4 5,0", None),  # before the reset that restarted the clock
        ("0,1 0,4 1,0 2,0 1,0 2,0", None),  # stacked over two clocks
    ],
)
def test_order_of_rows(rows, order):
    time, evid = np.array([row.split(",") for row in rows.split()], float).T
    frame = pd.DataFrame({"ID": 1, "TIME": time, "EVID": evid, "AMT": (evid > 0) * 10})
    if order is None:
        with pytest.raises(pk.DataError, match="Time runs backward"):
            pk.read_data(frame)
    else:
        assert pk.read_data(frame).position.tolist() == order
