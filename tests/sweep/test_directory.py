import pytest

from trident.errors import InputError
from trident.sweep.directory import lock_sweep_directory


@pytest.mark.parametrize("name", ["model", "plan.json", "study.log", "mlflow.db", "driver.lock"])
def test_directory_with_foreign_file_is_rejected_unchanged(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with (
        pytest.raises(InputError, match=f"would overwrite its {name}"),
        lock_sweep_directory(tmp_path),
    ):
        pass
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, '{"mine": 1}')]


def test_file_is_rejected_as_output_directory(tmp_path):
    (tmp_path / "notes").touch()
    with (
        pytest.raises(InputError, match="Cannot use --out"),
        lock_sweep_directory(tmp_path / "notes"),
    ):
        pass
