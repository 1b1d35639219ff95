import random
from urllib.parse import quote

import pytest

from tests import factories
from trident.cli.main import main
from trident.errors import InputError
from trident.tracking.location import (
    describe_tracking_store,
    resolve_tracking_uri,
    strip_credentials,
    validate_tracking_uri,
)


@pytest.mark.parametrize(
    "uri",
    [
        "ada:hunter2@host:5000",
        "//ada:hunter2@host",
        "http:/ada:hunter2@host",
        "htp://ada:hunter2@host",
        "http://ada:hunter2 two@host",
        "http://ada:12/hunter2@host",
        "http://ada:12?hunter2@host",
        "http://ada:12#hunter2@host",
        "http://ada:hunter2",
        "http://ada:hunter2@[::1",
        "postgresql://ada:a@hunter2@host/db",
        "mssql://host;password=hunter2",
        "sqlite://hunter2",
        "sqlite:///:memory:",
        "file:./mlruns",
        "http://",
    ],
)
def test_invalid_uri_is_rejected_without_being_quoted(uri, tmp_path, capsys):
    directory = factories.write_records(tmp_path, factories.make_sweep(), [])
    for command in ("report", "ui"):
        assert main([command, str(directory), "--tracking-uri", uri]) == 2
        message = capsys.readouterr().err
        assert "--tracking-uri" in message and "hunter2" not in message


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("https://ada:p@ss@host:5000/mlflow", "https://host:5000/mlflow"),
        ("http://[::1]:5000", "http://[::1]:5000"),
        ("postgresql+psycopg2://host/db?password=secret", "postgresql+psycopg2://host/db"),
        ("sqlite:////home/ada@lab/my runs.db", "sqlite:////home/ada@lab/my runs.db"),
        ("databricks", "databricks"),
    ],
)
def test_credentials_are_stripped(uri, expected):
    assert strip_credentials(validate_tracking_uri(uri)) == expected


def test_password_is_never_stored():
    rng = random.Random(0)
    for _ in range(300):
        password = "".join(rng.choices(["SECRET", "1", *" \t@:/?#%;[é"], k=4))
        scheme = rng.choice(["http://", "postgresql://"])
        assert validate_tracking_uri(f"{scheme}ada:{quote(password, safe='')}@host/x")
        uri = f"{rng.choice([scheme, ''])}ada:{password}@host/x"
        try:
            assert strip_credentials(validate_tracking_uri(uri)) == f"{scheme}host/x"
        except InputError as error:
            assert "SECRET" not in str(error) + strip_credentials(uri)


def test_environment_variable_applies_only_to_new_sweeps(tmp_path, monkeypatch):
    local = factories.write_records(tmp_path / "local", factories.make_sweep(), [])
    remote = factories.write_records(
        tmp_path / "remote", factories.make_sweep(tracking_uri="http://lab"), []
    )
    new = tmp_path / "new"
    monkeypatch.chdir(tmp_path)
    assert resolve_tracking_uri(None, new) is None

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///all.db")
    assert resolve_tracking_uri(None, new) == f"sqlite:///{tmp_path}/all.db"
    assert (resolve_tracking_uri(None, local), resolve_tracking_uri(None, remote)) == (
        None,
        "http://lab",
    )
    assert resolve_tracking_uri("http://other", remote) == "http://other"

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://ada:hunter2@lab")
    assert resolve_tracking_uri(None, remote) == "http://ada:hunter2@lab"
    assert (
        describe_tracking_store(new, resolve_tracking_uri(None, new))
        == "MLflow runs go to http://lab."
    )

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "file:./mlruns")
    assert resolve_tracking_uri(None, new) is None
    assert f"{new}/mlflow.db. MLFLOW_TRACKING_URI names a directory" in describe_tracking_store(
        new, None
    )

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "lab:5000")
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI does not start with a scheme"):
        resolve_tracking_uri(None, new)
