import json
import os

import pytest

from tests import factories
from trident.errors import InputError
from trident.reporting.report import REPORT_MANIFEST, write_generated_files, write_report

RELEASE_1_PAGE = "<title>shoes · TRIDENT Sweep</title>"


def write_files(directory, files, age=0):
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")
        os.utime(directory / name, (1e9 - age, 1e9 - age))


def read_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_text(encoding="utf-8") for path in paths}


def test_report_preserves_and_lists_user_files(tmp_path, capsys):
    names = ("tables/ablation.tex", "figures/ablation.svg", "tables/trials.tex", "report.html")
    user_content = dict.fromkeys(names, "mine")
    write_files(tmp_path, user_content)
    factories.write_records(
        tmp_path, factories.make_sweep(), [factories.make_run("trial-000", epochs=0)]
    )
    write_report(tmp_path)
    assert user_content.items() <= read_files(tmp_path).items()
    assert "trial-000" in read_files(tmp_path)["tables/trials.md"]
    assert "tables/trials.tex, report.html" in capsys.readouterr().err


def test_only_unedited_files_are_replaced_or_deleted(tmp_path):
    names = [f"tables/{letter}.md" for letter in "abcd"]
    write_generated_files(tmp_path, dict.fromkeys(names, "first"))
    write_files(tmp_path, {"tables/b.md": "edited", "tables/d.md": "edited"})
    for text in ("second", "third"):
        assert write_generated_files(tmp_path, dict.fromkeys(names[:2], text)) == ["tables/b.md"]
        assert read_files(tmp_path) == {names[0]: text, names[1]: "edited", names[3]: "edited"}
    (tmp_path / names[1]).unlink()
    assert write_generated_files(tmp_path, dict.fromkeys(names[:2], "third")) == []


def test_release_1_files_are_recognized_by_name_and_age(tmp_path):
    write_files(tmp_path, {"tables/ablation.md": "old", "tables/results.md": "mine"}, age=5)
    write_files(tmp_path, {"report.html": RELEASE_1_PAGE})
    write_files(tmp_path, {"tables/trials.md": "edited"}, age=-5)
    names = ("report.html", "tables/ablation.md", "tables/results.md", "tables/trials.md")
    assert write_generated_files(tmp_path, dict.fromkeys(names, "new")) == list(names[2:])
    assert [read_files(tmp_path)[name] for name in names] == ["new", "new", "mine", "edited"]


def test_crash_while_writing_keeps_files_replaceable(tmp_path, monkeypatch):
    write_generated_files(tmp_path, {"report.html": "first"})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("trident.reporting.report.write_atomically", lambda *_: 1 / 0)
        write_generated_files(tmp_path, {"report.html": "second"})
    assert write_generated_files(tmp_path, {"report.html": "third"}) == []


def test_manifest_cannot_name_other_files(tmp_path):
    write_generated_files(tmp_path, {"report.html": "same"})
    write_files(tmp_path, {"notes.txt": "same"})
    stored = json.loads((tmp_path / REPORT_MANIFEST).read_text())
    stored["digests"]["notes.txt"] = stored["digests"]["report.html"]
    (tmp_path / REPORT_MANIFEST).write_text(json.dumps(stored))
    write_generated_files(tmp_path, {})
    assert read_files(tmp_path) == {"notes.txt": "same"}


def test_symlink_and_file_in_place_of_directory_are_preserved(tmp_path):
    write_files(tmp_path, {"tables": "mine"})
    (tmp_path / "report.html").symlink_to("elsewhere.html")
    expected = {"tables/trials.md": "new", "report.html": "new"}
    assert write_generated_files(tmp_path, expected) == list(expected)
    assert read_files(tmp_path) == {"tables": "mine"}


def test_stored_prefix_cannot_write_outside_directory(tmp_path):
    sweep = factories.make_sweep({"prefix": "../../"})
    factories.write_records(tmp_path / "sweep", sweep, [factories.make_run("trial-000", epochs=0)])
    with pytest.raises(InputError, match="prefix"):
        write_report(tmp_path / "sweep")
    assert list(tmp_path.iterdir()) == [tmp_path / "sweep"]
