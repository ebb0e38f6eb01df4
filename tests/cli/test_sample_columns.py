import json
import warnings

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

from small_graphs import write_model

import leanlstm
from leanlstm.cli import build_parser, main, samples
from leanlstm.cli.common import CommandError

A, B, C = [0.5, 2.0, 7.75, -3.5], [-1.25, 0.25, 6.0, 1.5], [3.0, -4.5, 0.125, 2.25]
UNIX = [1700000000, 1700000007, 1700000100, 1700000160]
DATES = [f"2024-02-0{day}" for day in range(1, 5)]
CLASSES = [1, 0, 0, 1]


def table(header, *columns):
    lines = [",".join(map(str, row)) for row in zip(*columns, strict=True)]
    return "\n".join([header, *lines] if header else lines) + "\n"


@pytest.fixture
def read(tmp_path, capsys):
    """Reads a folder with a file for each text. Gives the columns fed from each, stderr, and the warnings."""

    def run(*texts, columns=None, features=3):
        (folder := tmp_path / "folder").mkdir()
        for number, text in enumerate(texts):
            (folder / f"{number}.csv").write_bytes(text.encode())
        session = leanlstm.accelerate(write_model(tmp_path / "model.onnx", ("n", "t", features)), include="*")
        options = ["--columns", columns] if columns else []
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = samples.read(build_parser().parse_args(["bench", "--samples", str(folder), *options]), session)
        warned = "\n".join(str(each.message) for each in caught)
        return [feeds["x"][0].T.tolist() for feeds in found], capsys.readouterr().err, warned

    return run


def test_a_plain_file_gets_a_line_and_no_warning(read):
    fed, err, warned = read(table("", A, B, C))
    assert (fed, warned) == ([[A, B, C]], "")
    assert "0.csv: read columns 1, 2, 3; left out none" in err


FULL = table("timestamp,c,note,a,b", UNIX, C, ["ok", 7, "", "1 5"], A, B)
PICKED = {
    "names": (FULL, "a, b,c"),
    "places under a header": (FULL, "4-5,2"),
    "BOM, CRLF and blank lines": ("\ufeff" + table("a,c,b", A, C, B).replace("\n", "\r\n") + "\r\n\r\n", "a,b,c"),
    "semicolons and decimal commas": (FULL.replace(",", ";").replace(".", ","), "a,b,c"),
    "a comma in a name": (table('"c","a, m/s","b"', C, A, B), '"a, m/s",b,c'),
    "a title and units": (table("Log, 2024\nc,a,b\nm,s,kg", C, A, B), "a,b,c"),
    "another case": (table("C,A,B", C, A, B), "a,b,c"),
    "no header": (table("", CLASSES, C, A, B), "3,4,2"),
    "pandas' index": (table(",b,a,c", range(4), B, A, C), "a,b,c"),
    "pandas' numbers": (table(",0,1,2,3", range(4), C, A, B, CLASSES), "1-2,0"),
}


@pytest.mark.parametrize(("text", "columns"), PICKED.values(), ids=PICKED)
def test_named_columns_are_fed_in_the_order_given(read, text, columns):
    fed, _, warned = read(text, columns=columns)
    assert fed == [[A, B, C]]
    assert "--columns" not in warned


def test_a_time_is_fed_if_it_is_named(read):
    fed, err, warned = read(table("year,a,b,c", range(1990, 1994), A, B, C), columns="year,a,c")
    assert (fed, warned) == ([[[1990, 1991, 1992, 1993], A, C]], "")
    assert "left out column 3 ('b')" in err


def test_a_second_column_that_is_asked_for_makes_the_comma_a_separator(read):
    assert read("0,5\n1,25\n2,5\n", columns="2", features=1)[0] == [[[5, 25, 5]]]


WARNED = {
    "label": (table("a,b,Class", A, B, CLASSES), "read columns 1 ('a'), 2 ('b'), 3 ('Class')"),
    "id": (table("a,userID,b", A, [7, 7, 3, 9], B), "2 ('userID')"),
    "percentages": (table("a,b,share,c", A, B, ["1%", "2%", "5%", "3%"], C), "left out column 3 ('share')"),
    "empty column": (table("a,gap,b,c", A, [""] * 4, B, C), "left out column 2 ('gap')"),
    "dates": (table("date,a,b,c", DATES, A, B, C), "left out column 1 ('date')"),
    "index": (table(",a,b,c", [7, 2, 9, 4], A, B, C), "left out column 1."),
}


@pytest.mark.parametrize(("text", "message"), WARNED.values(), ids=WARNED)
def test_a_doubt_names_the_column_and_the_remedy(read, text, message):
    warned = read(text)[2]
    assert message in warned
    assert "--columns" in warned


PLAIN = table("a,b,c", A, B, C)
REFUSED = {
    "time": ([table("a,b,Time (s)", A, B, UNIX)], None, r"column 3 \('Time \(s\)'\) may be a time.*--columns"),
    "Unix times without a header": ([table("", UNIX, A, B)], None, "column 1 may be a time.*--columns"),
    "newest first": ([table("timestamp,a,b", UNIX[::-1], A, B)], None, "'timestamp'.*--columns"),
    "year for a price": ([table("year,a,b,price", range(4), A, B, ["$1"] * 4)], None, "'year'.*--columns"),
    "one too many": ([table("a,b,c,label", A, B, C, CLASSES)], None, "'label'.*takes 3.*--columns"),
    "other header": ([PLAIN, table("a,b,d", A, B, C)], None, "1.csv: it has no column named 'c'"),
    "order of twins": ([table("a,a,b", A, B, C), table("b,a,a", A, B, C)], None, "1.csv: .*same name"),
    "unknown name": ([PLAIN], "a,b,e", r"no column named 'e'; it has columns 1 \('a'\)"),
    "name missing later": ([PLAIN, table("a,b,d", A, B, C)], "a,b,c", "1.csv: it has no column named 'c'"),
    "name without a header": ([table("", A, B, C)], "a,b,c", "no header.*by number"),
    "zero": ([PLAIN], "0,1,2", "from 1 to 3"),
    "beyond": ([PLAIN], "2-999999999", "from 1 to 3"),
    "place among numbers for names": ([table("0,1,2", A, B, C)], "1,2,3", "no column named '3'"),
    "twice": ([PLAIN], "a,b,1", r"column 1 \('a'\) twice"),
    "too few": ([PLAIN], "a,b", "2 column.*takes 3"),
    "text": ([table("date,a,b", DATES, A, B)], "date,a,b", r"line 2, column 1 \('date'\): '2024-02-01'"),
}


@pytest.mark.parametrize(("texts", "columns", "message"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_cause(read, texts, columns, message):
    with pytest.raises(CommandError, match=message):
        read(*texts, columns=columns)


@pytest.mark.parametrize("columns", [None, "a,b,c", "1-3"])
def test_a_folder_is_put_in_one_order_by_name(read, columns):
    turned = table("c,a,b", C, A, B)
    fed, err, warned = read(PLAIN, turned, turned, table(",a,b,c", range(4), A, B, C), columns=columns)
    assert fed == [[A, B, C]] * 4
    assert "1.csv and 1 more file(s): read columns 2 ('a'), 3 ('b'), 1 ('c')" in err + warned


def test_named_columns_are_found_under_different_headers(read):
    assert read(PLAIN, FULL, columns="a,b,c")[0] == [[A, B, C]] * 2


def test_a_wide_table_gets_a_short_line(read):
    err = read(table("", *[A] * 201), columns="2-201", features=200)[1]
    assert "12, 13, 186 more, 200, 201; left out column 1\n" in err


def test_the_command_keeps_stdout_for_json_and_escapes_names(tmp_path, capsys):
    (path := tmp_path / "x.csv").write_text(table("a,\x1b[2Jb,c,d", A, B, C, DATES))
    model = str(write_model(tmp_path / "model.onnx"))
    assert main(["bench", model, "--samples", str(path), "--window", "4", "--columns", "c,2,a", "--json"]) == 0
    out, err = capsys.readouterr()
    assert not json.loads(out)["made_up"]
    assert r"x.csv: read columns 3 ('c'), 2 ('\x1b[2Jb'), 1 ('a'); left out column 4 ('d')" in err


def test_columns_are_not_ignored_for_an_array(tmp_path, capsys):
    np.save(path := tmp_path / "x.npy", np.ones((4, 3)))
    assert main(["bench", str(write_model(tmp_path / "model.onnx")), "--samples", str(path), "--columns", "1-3"]) == 1
    assert "--columns picks from CSV files" in capsys.readouterr().err
