import pickle

import numpy as np
import pandas as pd
import pytest

import pkfilter as pk


def random_frame(seed):
    rng, size = np.random.default_rng(seed), 40
    dose = rng.random(size) < 0.3
    return pd.DataFrame(
        {
            "ID": np.sort(rng.integers(0, 5, size)).astype(str if seed % 2 else int),
            "TIME": np.cumsum(rng.exponential(size=size)),
            "DV": np.where(dose | (rng.random(size) < 0.1), np.nan, rng.normal(size=size)),
            "AMT": dose * 100.0,
            "RATE": dose * rng.choice([0, 5, -1, -2], size),
            "II": dose * 12,
            "ADDL": dose * rng.integers(0, 3, size),
            "SS": dose * rng.integers(0, 3, size),
            "CMT": rng.choice(["1", "gut", "0"], size),
            "DVID": rng.integers(1, 3, size),
            "WT": np.where(rng.random(size) < 0.1, np.nan, rng.normal(70, 9, size)),
            "SEX": rng.choice(np.array(["F", "M", None]), size),
        }
    )


@pytest.mark.parametrize("seed", range(10))
def test_equivalent_tables_are_equal(seed, read):
    frame = random_frame(seed)
    table = pk.read_data(frame)
    assert pk.read_data(table.to_frame()) == table
    assert read(frame.to_csv(index=False, sep=";", decimal=",")) == table
    assert pickle.loads(pickle.dumps(table)) == table
    stacked = frame.assign(kind=np.where(frame["AMT"] > 0, 0, frame["DVID"])).sort_values(["ID", "kind"], kind="stable")
    merged = pk.read_data(stacked.drop(columns="kind"))
    assert merged == table
    assert stacked["TIME"].to_numpy()[merged.position].tolist() == merged.time.tolist()
    assert table != pk.read_data(frame.assign(TIME=frame["TIME"] + 1))


def test_the_table_is_read_only_and_apart_from_its_source():
    frame = random_frame(0)
    table = pk.read_data(frame)
    assert frame.equals(random_frame(0))
    frame.loc[:, ["TIME", "WT"]] = 0.0
    assert table == pk.read_data(random_frame(0))
    assert pk.read_data(table) is table
    with pytest.raises(ValueError, match="read-only"):
        table.time[0] = 1


def test_types():
    table = pk.read_data(random_frame(1))
    assert {getattr(table, name).dtype.name for name in ("evid", "addl", "ss", "cens", "offsets", "position")} == {
        "int64"
    }
    assert {getattr(table, name).dtype.name for name in ("time", "dv", "amt", "rate", "dur", "ii", "limit")} == {
        "float64"
    }
    assert (table.subjects.name, table.subjects.dtype.kind) == ("ID", "i")
    assert table.dvid.isna().tolist() == (table.evid != 0).tolist()


def test_columns_by_name(read):
    table = read("ID,TIME,Dose,DV,LNDV,wt / 1,0,100,.,.,70 / 1,1,.,1,0,70", {"dv": "lndv"})
    assert table.column("WT").tolist() == [70, 70]
    assert table.column("amt").tolist() == table.column("DOSE").tolist() == [100, 0]
    assert (table.dv[1], table.column("DV")[1]) == (0, 1)
    assert pk.read_data(table.to_frame()) == table
    with pytest.raises(pk.DataError, match=r"no column 'AGE'.*wt"):
        table.column("AGE")


def test_a_column_can_be_declared_a_covariate(read):
    table = read("ID,TIME,AMT,DUR / 1,0,100,7", {"DUR": None})
    again = pk.read_data(table.to_frame())
    assert (again.dur[0], again.column("DUR")[0]) == (0, 7)


def test_take_resamples_subjects():
    frame = random_frame(2)
    table = pk.read_data(frame)
    taken = table.take([3, 0, 3], labels=[1, 2, 3])
    parts = [frame[frame["ID"] == table.subjects[old]].assign(ID=new) for new, old in enumerate([3, 0, 3], start=1)]
    assert taken == pk.read_data(pd.concat(parts))
    assert taken.position.tolist() == list(range(len(taken)))
    assert taken.where(0) == table.where(table.offsets[3])
    for positions in ([0, 0], [9], [0.5]):
        with pytest.raises(pk.OptionError):
            table.take(positions)


def test_the_data_sets():
    theophylline, phenobarbital = pk.read_data(pk.datasets.theophylline()), pk.read_data(pk.datasets.phenobarbital())
    assert "12 subjects, 120 observations, 12 doses" in repr(theophylline)
    assert "59 subjects, 155 observations, 589 doses" in repr(phenobarbital)
    assert theophylline.amt[0] == 319.992  # 4.02 mg/kg × 79.6 kg
    assert phenobarbital.covariates.columns.tolist() == ["WGT", "APGR"]
    assert pk.datasets.theophylline(time_zero=True)["EVID"].tolist()[:3] == [0, 1, 0]
