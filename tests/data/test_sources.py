"""One study, saved in the ways that people save it."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

import pkfilter as pk
from pkfilter.data import sheet, sources

CLEAN = "ID,TIME,DV,AMT,SITE\n7,0,.,1250.5,Zürich\n7,0.5,2.125,.,Zürich\n3,0,.,2000,Orléans\n3,12,0.75,.,Orléans\n"
HEADER, BODY = CLEAN.split("\n", 1)
COMMAS = "ID;TIME;DV;AMT;SITE / 7;0;;1.250,5;Zürich / 7;0,5;2,125;;Zürich / 3;0;;2000;Orléans / 3;12;0,75;;Orléans"
FORMS = {
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned": "  " + CLEAN.replace(",", "   ").replace("\n", " \n\t"),
    "padded": CLEAN.replace(",", " , "),
    "decimal commas": COMMAS,
    "quoted decimal commas": "\n".join('"' + row.replace(";", '","') + '"' for row in COMMAS.split(" / ")),
    "thousands": CLEAN.replace("1250.5", '"1,250.5"').replace("2000", "2 000"),
    "titles": "Dose and conc by subject ID and time\n\nsep=,\nExported,2024\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "empty columns": "".join(f",{row},,\n" for row in CLEAN.splitlines()),
    "comments": CLEAN + "# 3,24,0.1,.,Orléans\n",
    "header again": CLEAN + HEADER,
    "units row": f"{HEADER}\n,h,mg/L,mg,\n{BODY}",
    "units in names": f"#id,Time (h),conc_ng_ml,Dose [mg],SITE\n{BODY}",
    "monolix": f"Subject ID,time,OBSERVATION,AMOUNT,SITE\n{BODY}",
    "other missing marks": CLEAN.replace(",.,1", ",NA,1").replace(",.,Z", ",n/a,Z").replace(",.,", ",,"),
    "padded ids": CLEAN.replace("7,0,", "007,0,").replace("3,12", "3.0,12"),
    "fortran exponent": CLEAN.replace("2000", "2.0D+3"),
}


def test_the_clean_form(read):
    table = read(CLEAN)
    assert table.subjects.tolist() == [7, 3]
    assert table.offsets.tolist() == [0, 2, 4]
    assert table.time.tolist() == [0, 0.5, 0, 12]
    assert table.amt.tolist() == [1250.5, 0, 2000, 0]
    np.testing.assert_array_equal(table.dv, [np.nan, 2.125, np.nan, 0.75])
    assert table.column("site").tolist() == ["Zürich", "Zürich", "Orléans", "Orléans"]


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_same_table(read, form):
    assert read(FORMS[form]) == read(CLEAN)


def test_lines_are_counted_as_an_editor_counts_them(read):
    table = read('Title\n\nID,TIME,DV,NOTE\n1,1,5,"two\nlines"\n\n# a remark\n1,2,4,x\n')
    assert [table.where(row) for row in (0, 1)] == ["line 4 of study.csv", "line 8 of study.csv"]
    assert "Left out as comments: line 7" in repr(table)


def test_rows_marked_c_are_left_out_and_reported(read):
    table = read("C,ID,TIME,DV / C,1,0,lost / .,1,1,5 / C,2,0,1")
    assert (table.subjects.tolist(), table.dv.tolist()) == ([1], [5])
    assert table.notes == ("Left out as marked C: line 2, line 4",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("1,0,5 / 1,1,4", "no header"),
        ("ID,TIME,DV", "no data rows"),
        ("ID,T,DV / 1,0,5", "no TIME column.*ID, T, DV"),
        ("ID,TIME,DV,DV / 1,0,5,5", "Two columns"),
        ("ID,TIME,CONC,OBS / 1,0,5,5", "CONC and OBS could each be DV"),
        ("ID,TIME,DV,DOSE_GIVEN / 1,0,.,5", "DOSE_GIVEN may hold doses"),
        ("ID,TIME,DV / 1,1,2,5 / 1,2,3", r"header's 3 columns: line 2 \('4 cells'\)"),
        ("ID TIME AMT DV / 1 0 100 . / 1 1 5", "header's 4 columns: line 3"),
        ('ID,TIME,DV / 1,1,2 / 1,2,"3 / 1,3,4', "quote opens on line 3"),
        ("ID,TIME,DV / 1,1,2 / Total,1,2", "summary.*line 3"),
        ("ID,TIME,DV / 1,1,2 / C1,2,2", "comment mark: line 3"),
        ("WT,ID,TIME,DV / #DIV/0!,1,1,x", "DV is not a number: line 2"),
        ("ID;TIME;AMT / 1;0,5;1.000", "decimals or for thousands: line 2"),
        ("ID;TIME;WT / 1;1;1,234", "decimals or for thousands: line 2"),
        ("ID,TIME\0", "NUL"),
    ],
)
def test_unclear_files_are_refused(read, text, message):
    with pytest.raises(pk.DataError, match=message):
        read(text)


def test_the_decimal_option_settles_a_doubtful_number(read):
    text = "ID;TIME;AMT / 1;0;1,250 / 1;1;1.500"
    assert read(text, decimal=",").amt.tolist() == [1.25, 1500]
    assert read(text, decimal=".").amt.tolist() == [1250, 1.5]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_asked_for(read, encoding):
    with pytest.raises(pk.DataError, match=f"encoding='{encoding}'"):
        read(CLEAN.encode(encoding))
    assert read(CLEAN.encode(encoding), encoding=encoding) == read(CLEAN)


def test_text_ids_that_look_alike_stay_apart(read):
    assert read("ID,TIME / 1.1,0 / 1.10,0 / 1E2,0 / 100,0").subjects.tolist() == ["1.1", "1.10", "1E2", "100"]
    assert read("ID,TIME / 9007199254740993,0 / 9007199254740992,0").n_subjects == 2


def test_floats_survive_a_file_exactly(read):
    frame = pd.DataFrame({"ID": 1, "TIME": np.arange(500), "DV": np.random.default_rng(0).lognormal(0, 5, 500)})
    assert read(frame.to_csv(index=False)).dv.tolist() == frame["DV"].tolist()


def workbook(path, **tabs):
    book = openpyxl.Workbook()
    for title, rows in tabs.items():
        tab = book.create_sheet(title)
        for row in rows:
            tab.append(row)
    book.save(path)
    return path


def test_a_workbook_with_a_cover_sheet_a_title_and_typed_cells(tmp_path):
    day = datetime.datetime(2024, 1, 31)
    rows = [["Study 1"], [], ["ID", "Date", "Time", "Dose", "Conc"], [1, day, datetime.time(23), 100], []]
    rows += [
        [1, day + datetime.timedelta(1), datetime.time(1, 30), None, 1.234],
        [1, "2024-02-02", "23:00", ".", "<0,5"],
    ]
    table = pk.read_data(workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Data=rows))
    assert table.time.tolist() == [0, 2.5, 48]
    assert (table.dv[1:].tolist(), table.cens.tolist()) == ([1.234, 0.5], [0, 0, 1])
    assert table.where(1) == "row 6 of sheet 'Data' of a.xlsx"


def test_a_workbook_with_two_tables_needs_a_choice(tmp_path):
    path = workbook(tmp_path / "a.xlsx", PK=[["ID", "TIME"], [1, 1]], PD=[["ID", "TIME"], [1, 2]])
    with pytest.raises(pk.DataError, match="sheet='PK'"):
        pk.read_data(path)
    assert pk.read_data(path, sheet="pd").time.tolist() == [2]


@pytest.mark.parametrize(
    ("name", "message"), [("a.xlsx", "not a readable"), ("a.xls", "Save it"), ("no/a", "Cannot open")]
)
def test_files_that_cannot_be_opened(tmp_path, name, message):
    (tmp_path / name.split("/")[0]).write_text("x")
    with pytest.raises(pk.DataError, match=message):
        pk.read_data(tmp_path / name)


def test_frames_of_any_dtype(read):
    frame = read(CLEAN).to_frame()
    for other in (frame.convert_dtypes(), frame.astype(object), frame.astype("category"), frame.set_index("ID")):
        assert pk.read_data(other) == read(CLEAN)
    assert pk.read_data(frame).where(2) == "row 2 of the data frame"


def test_a_frame_with_lists_in_its_cells():
    with pytest.raises(pk.DataError, match="TIME of the data frame holds lists"):
        pk.read_data(pd.DataFrame({"ID": [1], "TIME": [[1, 2]]}))


def test_size_limits(read, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_ROWS", 3)
    with pytest.raises(pk.DataError, match=r"4 rows in study.csv, and the limit is 3"):
        read(CLEAN)
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 10)
    with pytest.raises(pk.DataError, match="bytes"):
        read(CLEAN)


@pytest.mark.parametrize(
    "options",
    [
        {"columns": {"LNDV": "DV"}},
        {"columns": ["ID"]},
        {"decimal": ";"},
        {"date_order": "x"},
        {"lloq": "1"},
        {"encoding": "x"},
    ],
)
def test_bad_options(read, options):
    with pytest.raises(pk.OptionError):
        read(CLEAN, **options)
