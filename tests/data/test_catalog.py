import subprocess
import sys

from tests.data.samples import get_check_error, write_table
from trident.data.catalog import get_dataset_title, list_output_directory_names


def test_import_does_not_load_numpy_or_torch():
    code = "import sys, trident.data.catalog; print({'numpy', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_spreadsheet_lock_file_is_rejected(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~$labels.csv").write_bytes(b"\x05\xff")
    assert "such as labels.csv" in get_check_error(capsys, "~$labels.csv")
    assert "no dataset" in get_check_error(capsys, "~no one/a.csv")


def test_generic_table_names_are_qualified_by_directory(tmp_path):
    names = ("cards/labels.csv", "old/cards/labels.csv", "shop/data/Train_2.csv", "cards/deck.csv")
    specs = [str(write_table(tmp_path / name, [])) for name in names]
    expected_titles = ["cards/labels", "cards/labels", "shop/data/Train_2", "deck"]
    assert list(map(get_dataset_title, specs)) == expected_titles
    first, second = map(list_output_directory_names, specs[:2])
    assert first[:2] == second[:2] == ["labels", "cards-labels"] and first[2] != second[2]
