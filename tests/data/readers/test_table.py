from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.samples import (
    get_check_error,
    get_contents,
    get_counts,
    get_split_sizes,
    load_path,
    make_catalog,
    run_data_check,
    write_catalog_images,
    write_table,
)
from trident.data.load import load_dataset
from trident.data.readers.table import write_dataframe_table
from trident.data.readers.table_formats import format_cell, parse_container
from trident.errors import InputError

HEADER = "image,attribute,object"
SPLIT_ROWS = [(f"shots/{image_id}.png", *cells) for image_id, *cells in make_catalog()]
ROWS = [row[:3] for row in SPLIT_ROWS]


@pytest.fixture
def table(tmp_path):
    write_catalog_images(tmp_path / "shots")
    return tmp_path / "labels.csv"


def rename_labels(**labels):
    return [(image, *(labels.get(label, label) for label in pair)) for image, *pair in ROWS]


def test_missing_values_are_skipped_with_warning(table, capsys):
    markers = ["", "N/A", "NA", "nan", "NaN", "#N/A", "<NA>", "NULL", "None", "-", "?", "Unknown"]
    markers += ["n.a.", "(null)", "\\N", "np.nan", "-1.#IND", "{}", "[None]", '{"choices": []}']
    pairs = [pair for marker in markers for pair in ((marker, "hat"), ("red", marker))]
    result = run_data_check(capsys, write_table(table, ROWS + [("x.png", *pair) for pair in pairs]))
    assert get_counts(result) == (3, 3, 50)
    assert "is missing: 40 (line 52" in result["notes"][0]


@pytest.mark.parametrize(
    ("label", "word"), [("red", "None"), ("red", "none"), ("red", "missing"), ("cup", "nan")]
)
def test_frequent_ambiguous_marker_must_be_escaped(table, capsys, label, word):
    message = get_check_error(capsys, write_table(table, rename_labels(**{label: word})))
    assert f"{word!r}. Is that a label or a missing value?" in message

    dataset = load_path(write_table(table, rename_labels(**{label: f"'{word}"})))
    assert word in dataset.attributes + dataset.objects
    run_data_check(capsys, table, "--save-split", table.with_name("split.csv"))
    assert get_contents(load_path(table.with_name("split.csv"))) == get_contents(dataset)


def test_mostly_empty_labels_are_rejected(table, capsys):
    rows = [(row[0], "" if index % 4 else row[1], row[2]) for index, row in enumerate(ROWS)]
    message = get_check_error(capsys, write_table(table, rows))
    assert "labels.csv:3: no attribute or no object" in message


def test_repeated_row_counts_once(table, capsys):
    repeats = [
        (f"./{image}", attribute.upper(), object_) for image, attribute, object_ in ROWS[::10]
    ]
    result = run_data_check(capsys, write_table(table, ROWS + repeats))
    assert get_counts(result) == (3, 3, 50)
    assert "5 (labels.csv:52" in " ".join(result["notes"])


def test_container_with_one_label_is_unwrapped(table, capsys):
    templates = ['["%s"]', "['%s']", '{"choices": ["%s"]}', "('%s',)", "{'%s'}", "[%s]", "{%s}"]
    templates += ['[{"taxonomy": [["%s"]]}]', 'c("%s")', '["%s", null]', "%s;"]
    rows = [
        (image, template % attribute, template % object_)
        for template, (image, attribute, object_) in zip(templates, ROWS, strict=False)
    ]
    result = run_data_check(capsys, write_table(table, rows + ROWS[len(rows) :]))
    assert get_counts(result) == (3, 3, 50)


def test_rows_with_several_labels_are_skipped_with_warning(table, capsys):
    cells = ['{"choices": ["red", "blue"]}', "['red', 'blue']", "['red' 'blue']", "[red, blue]"]
    cells += ["('red', 'pink')", "{red,blue}", "red, blue", "Red|blue", "red;blue", "red\nblue"]
    cells += ["red, pink"]
    rows = [("x.png", cell, "hat") for cell in cells]
    result = run_data_check(capsys, write_table(table, ROWS + rows))
    assert get_counts(result) == (3, 3, 50)
    assert "several labels (write one row per label): 11 (line 52" in result["notes"][0]
    assert "rows have several labels" in get_check_error(capsys, write_table(table, rows))


@pytest.mark.parametrize("cell", ['{"id": 3, "name": "red"}', '{"red": 0.9}', '["red", "bl'])
def test_unrecognised_container_is_rejected(table, capsys, cell):
    message = get_check_error(capsys, write_table(table, [*ROWS, (ROWS[0][0], cell, "hat")]))
    assert f"labels.csv:52: {cell!r} is neither plain text nor a list" in message


@pytest.mark.parametrize("label", ["red, dark", "blue/green", "(old) red", "[new] red", "c(3)"])
def test_punctuation_in_label_is_kept(table, label):
    assert label in load_path(write_table(table, rename_labels(red=label))).attributes


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text().map(str.strip), min_size=1))
def test_formatted_list_round_trips(items):
    assert parse_container(format_cell(items)) == items


@pytest.mark.parametrize(
    ("column", "held_out", "training"),
    [
        ("is_valid", "True", "False"),
        ("isValidation", "1.0", "0.0"),
        ("is_test", "1", "0"),
        ("test", "x", ""),
        ("Held out", "yes", "no"),
        ("is_train", "FALSE", "TRUE"),
        ("is_training_image", "0", "1"),
    ],
)
def test_boolean_column_defines_test_split(table, capsys, column, held_out, training):
    rows = [(*row, held_out if split == "test" else training) for *row, split in SPLIT_ROWS]
    result = run_data_check(capsys, write_table(table, rows, f"{HEADER},{column}"))
    assert result["test"]["images"] == 11
    expected = {table.parent / row[0] for row in SPLIT_ROWS if row[3] == "test"}
    assert set(load_path(table).test.images) == expected


@pytest.mark.parametrize("splits", [("val", "test"), ("train", "val", "test")])
def test_several_boolean_columns_define_all_splits(table, capsys, splits):
    header = ",".join([HEADER, *(f"is_{split}" for split in splits)])
    rows = [(*row[:3], *(row[3] == split for split in splits)) for row in SPLIT_ROWS]
    assert get_split_sizes(run_data_check(capsys, write_table(table, rows, header))) == [28, 11, 11]
    write_table(table, [*rows, (*ROWS[0], *[True] * len(splits))], header)
    assert "labels.csv:52: exactly one of is_" in get_check_error(capsys, table)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("fold", "01234"),
        ("kfold", "01"),
        ("test_only", ["True", "False"]),
        ("exclude_from_training", ["x", "", ""]),
        ("split_id", "012"),
        ("train_test", "01"),
        ("is_valid", "1110"),
        ("is_test", ["WAHR", "FALSCH"]),
        ("stage", ["train", "holdout"]),
        ("usage", ["", "", "test"]),
    ],
)
def test_ambiguous_split_column_is_rejected(table, capsys, column, values):
    rows = [(*row, values[index % len(values)]) for index, row in enumerate(ROWS)]
    message = get_check_error(capsys, write_table(table, rows, f"{HEADER},{column}"))
    assert f"the column {column!r}" in message


def test_other_columns_do_not_define_split(table, capsys):
    rows = [(*row, True, index % 2, index, index % 3) for index, row in enumerate(ROWS)]
    write_table(table, rows, f"{HEADER},is_valid,in_stock,val,test_date")
    assert "Columns not used: 4" in run_data_check(capsys, table)["notes"][0]


def test_columns_option_selects_columns(table, capsys):
    rows = [(image_id, f"season {image_id % 4}", *pair) for image_id, *pair, _ in make_catalog()]
    write_table(table, rows, "id,season,baseColour,articleType")
    assert "--columns" in get_check_error(capsys, table)
    for columns, count in (("id, basecolour,articleType", 3), ("id,season,articleType", 4)):
        assert run_data_check(capsys, table, "--columns", columns)["attributes"] == count
    for columns, expected in (("id,season", "three different"), ("id,hue,season", "named hue")):
        assert expected in get_check_error(capsys, table, "--columns", columns)


def test_saved_split_round_trips_and_overwrites_nothing(table, capsys):
    write_table(table, rename_labels(red='=1+1,"é"'))
    split_path, original_bytes = table.parent / "paper/split.csv", table.read_bytes()
    for _ in range(2):
        run_data_check(capsys, table, "--save-split", split_path)
    assert split_path.read_text().startswith(f"{HEADER},set\n../shots/")
    assert "\"'=1+1" in split_path.read_text()
    assert get_contents(load_path(split_path)) == get_contents(load_path(table))
    get_check_error(capsys, table, "--save-split", table)
    assert table.read_bytes() == original_bytes


@pytest.fixture
def frame(table, monkeypatch):
    monkeypatch.chdir(table.parent)
    return pd.DataFrame(SPLIT_ROWS, columns=["image", "attribute", "object", "set"])


def test_dataframe_table_matches_csv_from_any_directory(frame, table, monkeypatch):
    expected = load_path(write_table(table, SPLIT_ROWS, f"{HEADER},set"))
    path = write_dataframe_table(frame, Path("out"))
    typed_frame = frame.astype({"attribute": "category", "object": "string"}).assign(
        image=frame.image.map(Path), embedding=[np.zeros(2)] * len(frame)
    )
    assert write_dataframe_table(typed_frame.set_index("image"), Path("out")) == path
    assert write_dataframe_table(frame[1:], Path("out")) != path
    monkeypatch.chdir("out")
    assert load_path(path).splits == expected.splits


def test_dataframe_nulls_booleans_numbers_and_lists_are_converted(frame, tmp_path):
    frame = pd.DataFrame(
        {
            "photo": [[image] for image in frame.image],
            "size": frame.attribute.map({"red": 1, "blue": 2, "green": 3}),
            "kind": frame.object.replace("cup", "=cup").astype("category"),
            "is_test": (frame["set"] == "test").astype("boolean"),
        }
    )
    frame.loc[4, "size"] = np.nan
    frame.loc[5, "kind"] = None
    path = write_dataframe_table(frame, tmp_path / "out", "photo,size,kind")
    dataset = load_dataset(str(path), "photo,size,kind")
    assert (dataset.attributes, dataset.objects) == (("1", "2", "3"), ("=cup", "hat", "shoe"))
    assert sum(len(split.images) for split in dataset.splits.values()) == 48
    assert len(dataset.test.images) == 11


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda frame: frame.drop(columns="object"), "no column is named object"),
        (lambda frame: frame[:0], "no labelled rows"),
        (lambda frame: frame.replace("shots/102.png", "x.png"), "DataFrame:2: the image .*x.png"),
        (lambda frame: frame.replace("shots/102.png", None), "DataFrame:2: no image"),
        (lambda frame: pd.concat([frame, frame.object], axis=1), "two columns are named 'object'"),
        (lambda frame: frame.to_dict(), "must be a pandas DataFrame, not dict"),
    ],
)
def test_invalid_dataframe_writes_nothing(frame, tmp_path, transform, expected):
    with pytest.raises(InputError, match=expected):
        write_dataframe_table(transform(frame), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_test_split_without_unseen_pair_is_the_only_error(table, capsys):
    rows = [(*row, index % 4 == 0) for index, row in enumerate(ROWS)]
    message = get_check_error(capsys, write_table(table, rows, f"{HEADER},is_test"))
    assert "the test set has no image of an unseen pair" in message and "val set" not in message
