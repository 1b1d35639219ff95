import pytest

from tests.data.samples import ROWS, get_contents, get_load_error, load_path, write_standard_dataset

HEADER = "image,attribute,object,set\n"
BODY = "".join(f"images/{image},{a},{o},{name}\n" for image, (a, o), name in ROWS)
PLAIN_CSV = HEADER + BODY


@pytest.fixture
def write_csv(tmp_path):
    write_standard_dataset(tmp_path)

    def write_file(text):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "labels.csv"

    return write_file


DIALECTS = {
    "plain": PLAIN_CSV,
    "windows": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n").replace("/", "\\"),
    "semicolons": "sep=;\n" + PLAIN_CSV.replace(",", ";"),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "title": 'My "best" photos,,,\n,,,\n' + PLAIN_CSV,
    "empty rows and columns": PLAIN_CSV.replace("\n", ",,\n,,,,,\n\n"),
    "quoted and padded": '"' + PLAIN_CSV.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "synonyms": "File Name,Attr,Objects,SPLIT\n" + BODY.replace(",val", ",Validation"),
    "other columns": "note," + PLAIN_CSV.replace("\nimages", '\n"a, b,\nc",images'),
    "joined tables": PLAIN_CSV.replace("images/red_hat", HEADER + "images/red_hat"),
    "names under images/": PLAIN_CSV.replace("images/", ""),
    "a stray capital": PLAIN_CSV.replace("red,hat", "Red,hat"),
    "an invisible space": PLAIN_CSV.replace("red,hat", "red\u200b,hat"),
    "wide letters": PLAIN_CSV.replace("red,hat", "ｒｅｄ,hat"),
    "rows left out": PLAIN_CSV + "gone.png,red,hat,NA\n",
}


@pytest.mark.parametrize("text", DIALECTS.values(), ids=DIALECTS)
def test_csv_dialects_are_equivalent(write_csv, tmp_path, text):
    assert get_contents(load_path(write_csv(text))) == get_contents(load_path(tmp_path))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ":1: no column is named image or attribute or object"),
        ("image,colour,object\n", ":1: no column is named attribute"),
        (HEADER, ": no row is part of the dataset"),
        (PLAIN_CSV.encode("utf-16"), ":1: this is not UTF-8"),
        ((PLAIN_CSV + "a.png,usé,hat,val").encode("cp1252"), ":8: this is not UTF-8"),
        ("Title\n" + PLAIN_CSV + "a.png,red\n", ":9: no object"),
        (PLAIN_CSV + "a.png,red,dark,hat,val\n", ":8: more cells than the header"),
        (PLAIN_CSV + "a.png,red,hat,\n", ":8: no split, though other rows have one"),
        (PLAIN_CSV + "a.png,red,hat,tset\n", ":8: the split is 'tset'"),
        (PLAIN_CSV.replace("red,hat", "\x1b[31mred,hat"), ":6: the label '\\x1b[31mred' holds a"),
        (PLAIN_CSV.replace("red,hat", "red" * 70 + ",hat"), ":6: the label 'redred"),
        (PLAIN_CSV + "x" * 300 + ",red,hat,val\n", ":8: the image"),
        (PLAIN_CSV + "images/red_shoe/0.png,red,shoe,test\n", ":8: an image in two sets"),
        (
            PLAIN_CSV.replace("set", "set,note").replace("train", 'train,"a', 1),
            ":2: unexpected end",
        ),
        (PLAIN_CSV.replace("set", "set,Set"), ":1: two columns are named 'set'"),
        (PLAIN_CSV.replace("set", "fold"), ":1: the column 'fold' has split names"),
    ],
)
def test_invalid_csv_error_names_line_and_cause(write_csv, text, expected):
    assert f"labels.csv{expected}" in get_load_error(write_csv(text))


def test_workbook_is_rejected(tmp_path):
    (tmp_path / "labels.xlsx").write_bytes(b"PK")
    assert "save a spreadsheet as CSV" in get_load_error(tmp_path / "labels.xlsx")


def test_auxiliary_file_is_read_beside_table(write_csv, tmp_path):
    (tmp_path / "aux_label.jsonl").write_text('{"red shoe": ["a", "b", "c"]}')
    dataset = load_path(write_csv(PLAIN_CSV))
    assert dataset.auxiliary == {("red", "shoe"): ("a", "b", "c")}
    assert dataset.warnings == ("Seen pairs that aux_label.jsonl lacks: 1 ('blue hat').",)
