import numpy as np
import pytest

from leanlstm.cli.samples.columns import Columns

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VALUES = [[0.5, -1.25, 3.0], [2.0, 0.001, -4.5], [7.75, 6.0, 0.125], [-3.5, 1.5, 2.25]]
CLEAN = "0.5,-1.25,3\n2,1e-3,-4.5\n7.75,6,0.125\n-3.5,1.5,2.25\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def prefixed(text, firsts):
    return "".join(f"{first}{line}\n" for first, line in zip(firsts, text.splitlines(), strict=True))


@pytest.fixture
def read(tmp_path):
    def run(content, columns=3):
        path = tmp_path / "samples.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        reader = Columns()
        values = reader.read(path, columns.__eq__, f"the input takes {columns}")
        reader.report()
        return values.tolist()

    return run


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "# a b c\n" + CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", ", "),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "BOM": CLEAN.encode("utf-8-sig"),
    "code page": ("°C;é;ü\n" + GERMAN).encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "header": "a,b,c\n" + CLEAN,
    "title": "Readings, 2024\n\na,b,c\n" + CLEAN,
    "title without a header": "Readings, 2024\n" + CLEAN,
    "Excel's hint": "sep=;\na;b;c\n" + GERMAN,
    "empty rows": "\n,,\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "dates": "day;a;b;c\n" + prefixed(GERMAN, [f"0{day}.02.2024;" for day in range(1, 5)]),
    "pandas": ",0,1,2\n" + prefixed(CLEAN, ["7,", "2,", "9,", "4,"]),
    "pandas without its index": "0,1,2\n" + CLEAN,
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == VALUES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1e-3", ""), "line 2, column 2: a value is missing"),
        (CLEAN.replace("1e-3", "nan"), "line 2, column 2: 'nan'"),
        (CLEAN.replace("1e-3", "1e999"), "line 2, column 2: '1e999'"),
        (
            "a,b,c\n1,(2.5),3\n(4),5,6\n7,(8),9\n1,(2),3-\n(7),8,(9)\n(1),2,(3)\n",
            r"line 2, column 2 \('b'\): '\(2.5\)'",
        ),
        (CLEAN.replace("0.5", "O.5"), "line 1, column 1: 'O.5'"),
        ("nan,nan,nan\n" + CLEAN, "line 1, column 1"),
        ("\n" + CLEAN + "1,2\n", "line 6, column 3"),
        (CLEAN + "1,2,3,4\n", "line 1, column 4|line 5 has 4"),
        (f"a,b,c\n{CLEAN}a,b,c\n{CLEAN}", "line 6, column 1"),
        (prefixed(CLEAN, ["a,", "b,", "c,", "Total,"]), "line 4, 'Total'"),
        (GERMAN.replace("7,75", "7.750"), "'7.750' on line 3.*thousands"),
        ("1,250\t2\t3\n4\t5\t6\n", "'1,250' on line 1.*thousands"),
        (prefixed(CLEAN, ["5,", "1,", "9,", "2,"]), "4 column.*takes 3"),
        (",a,b\n0,1.5,2\n1,2.5,3\n2,0.5,1\n", "2 column.*takes 3"),
        (prefixed(CLEAN, ["1,", "2,", "3,", "4,"]), "4 column.*--columns"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("", "no rows"),
        ("a,b,c\n", "no rows"),
        (bytes(range(256)), "neither"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_place(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_one_comma_is_a_separator_unless_it_may_be_decimal(read):
    assert read("1,5\n7,25\n3,5\n", columns=2) == [[1, 5], [7, 25], [3, 5]]
    with pytest.raises(ValueError, match="3,5 may be one number or two"):
        read("1,5\n7,25\n3,5\n", columns=1)
    with pytest.raises(ValueError, match="2 column"):
        read("a,b\n1,5\n7,25\n3,5\n", columns=1)


def test_every_row_is_checked(read):
    assert np.array_equal(read(CLEAN * 100), VALUES * 100)
    with pytest.raises(ValueError, match="line 401 has 4 cells"):
        read(CLEAN * 100 + "1,2,3,4\n")
