import pytest


@pytest.fixture
def write_config(tmp_path):
    """A function that writes its text to a config file and returns the path."""

    def write_file(text, encoding="utf-8"):
        (path := tmp_path / "sweep.yaml").write_bytes(text.encode(encoding))
        return path

    return write_file
