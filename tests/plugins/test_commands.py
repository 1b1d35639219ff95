"""A plugin file outside the checkout, through every command, on real Ray and MLflow."""

import json
import shutil
import subprocess
import sys

import mlflow.pyfunc
import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import trident
from tests.plugins.sources import write_plugin, write_sweep_inputs
from trident.cli.main import main
from trident.config.options import format_flag
from trident.families import registry
from trident.records import read_runs

# The plugin appends to this file whenever it is executed.
TRACE = "import pathlib\nwith pathlib.Path({!r}).open('a') as file: file.write('x')\n"


def run_process(*arguments):
    command = [sys.executable, "-m", "trident", *map(str, arguments), "--json"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def run_main(capsys, monkeypatch):
    def run(*arguments, expected_code=0):
        monkeypatch.setattr(registry, "_plugins", {})  # as in a new process
        code = main([*map(str, arguments), "--json"])
        output = capsys.readouterr()
        assert code == expected_code, output.err
        return output.err if code else json.loads(output.out)

    return run


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The plugin fails at first, is fixed, and then wins, because TRIDENT's lr is 0."""
    root = tmp_path_factory.mktemp("plugin-sweep")
    options = write_sweep_inputs(root) | {"trials": 3, "out": root / "sweep", "ablation_seeds": 1}
    path, prefix = root / "method/mine.py", TRACE.format(str(root / "trace")) + "import layers\n"
    arguments = [item for name, value in options.items() for item in (format_flag(name), value)]
    arguments += [
        "--ablate",
        "--family",
        "trident",
        path,
        "--lr",
        0,
        "--set",
        "mine.lr=0.05",
        "mine.epochs=6",
    ]

    write_plugin(path, ("batch.pair_indices", "batch.misspelled"), prefix=prefix)
    (root / "method/layers.py").touch()
    failure = run_process("sweep", *arguments)
    write_plugin(path, prefix=prefix)
    success = run_process("sweep", *arguments)
    assert success.returncode == 0, success.stderr
    image = next((root / "photos/images").iterdir())
    fields = {
        "root": root,
        "plugin": path,
        "directory": root / "sweep",
        "image": image,
        "failure": failure,
    }
    return type("Sweep", (), fields | {"result": json.loads(success.stdout), "log": success.stderr})


def test_plugin_bug_stops_the_sweep_with_its_error(sweep):
    assert sweep.failure.returncode == 1
    assert "runs of mine all failed alike: AttributeError" in sweep.failure.stderr


def test_each_family_has_its_own_search_with_the_same_budget_and_seeds(sweep):
    searches, runs = sweep.result["searches"], read_runs(sweep.directory).values()
    assert list(searches) == ["trident", "mine"]
    assert sweep.result["trials"] == searches["trident"]["trials"]
    storage = JournalStorage(JournalFileBackend(str(sweep.directory / "study.log")))
    for family, search in searches.items():
        assert (
            len(search["trials"])
            == len(optuna.load_study(study_name=family, storage=storage).trials)
            == 3
        )
    assert {name for trial in searches["mine"]["trials"] for name in trial["params"]} == {"scale"}
    for family, lr, epochs in (("trident", 0, 2), ("mine", 0.05, 6)):
        settings = [run.settings for run in runs if run.family == family]
        assert {(values["lr"], values["epochs"]) for values in settings} == {(lr, epochs)}
        assert {values["seed"] for values in settings} == {0, 1, 2, 101}


def test_plugin_is_ablated_and_compared_with_trident(sweep):
    result = sweep.result
    assert list(result["searches"]["mine"]["ablation"]) == ["full", "unscaled"]
    assert "no-faa" in result["ablation"]
    expected = tuple(result["families"][family]["name"] for family in ("mine", "trident"))
    assert expected in {(verdict["model"], verdict["against"]) for verdict in result["verdicts"]}
    assert "unscaled" in (sweep.directory / "tables/mine-ablation.md").read_text()


def test_review_and_model_loading_execute_no_plugin(sweep, run_main):
    trace = (sweep.root / "trace").read_text()
    assert run_main("status", sweep.directory) == sweep.result
    assert "mine" in set(trident.load_sweep(sweep.directory).results["family"])
    error = run_main("predict", sweep.directory, sweep.image, expected_code=2)
    assert "--family" in error
    with pytest.raises(trident.InputError, match="executes no code"):
        trident.load_sweep(sweep.directory).winner  # noqa: B018
    assert (sweep.root / "trace").read_text() == trace


def test_model_predicts_with_the_file_or_its_stored_copy_but_not_other_code(
    sweep, run_main, tmp_path
):
    model = shutil.copytree(sweep.directory / "model", tmp_path / "model")
    [copy] = model.glob("code/*/mine.py")
    expected = run_main("predict", model, sweep.image, "--family", sweep.plugin)
    assert run_main("predict", model, sweep.image, "--family", copy) == expected
    other = write_plugin(tmp_path / "other.py")
    assert "differs" in run_main("predict", model, sweep.image, "--family", other, expected_code=2)


def test_train_repeats_the_winner_and_refit_trains_it(sweep, run_main, tmp_path):
    config = sweep.directory / "winner.yaml"
    for _ in range(2):  # the second run may replace the first
        trained = run_main("train", "--config", config, "--out", tmp_path / "train")
    exported = run_main("evaluate", sweep.directory, "--family", sweep.plugin)
    assert trained["test"]["auc"] == exported["auc"]
    run_main("refit", sweep.directory, "--out", tmp_path / "refit")
    assert trident.Recognizer(tmp_path / "refit", family=sweep.plugin).predict(sweep.image)


def test_train_does_not_execute_a_plugin_that_its_output_directory_names(sweep, run_main, tmp_path):
    member = {"family": str(sweep.plugin), "backbone": "any", "weight": 1}
    (tmp_path / "settings.yaml").write_text(json.dumps({"dataset": "demo", "blend": [member]}))
    trace = (sweep.root / "trace").read_text()
    flags = "--dataset", sweep.root / "photos", "--backbone", sweep.root / "tiny-dinov2"
    error = run_main("train", *flags, "--family", "linear", "--out", tmp_path, expected_code=2)
    assert "another run's settings.yaml" in error
    assert (sweep.root / "trace").read_text() == trace


def test_mlflow_model_loads_only_with_the_environment_variable(sweep, monkeypatch):
    [model] = (path.parent for path in sweep.directory.glob("mlartifacts/**/MLmodel"))
    with pytest.raises(trident.InputError, match="TRIDENT_FAMILY"):
        mlflow.pyfunc.load_model(str(model))
    monkeypatch.setenv("TRIDENT_FAMILY", str(sweep.plugin))
    assert len(mlflow.pyfunc.load_model(str(model)).predict([sweep.image.read_bytes()])) == 1


def test_resume_rejects_changed_code_and_accepts_the_stored_copy(sweep, run_main, tmp_path):
    directory = shutil.copytree(
        sweep.directory, tmp_path / "sweep", ignore=shutil.ignore_patterns("ml*")
    )
    (sibling := sweep.root / "method/layers.py").write_text("CHANGED = True")
    try:
        trace = (sweep.root / "trace").read_text()
        error = run_main("sweep", "--out", directory, expected_code=2)
        assert "'mine' has changed" in error
        assert (sweep.root / "trace").read_text() == trace
        assert "has changed" in run_main(
            "sweep", "--out", directory, "--family", "trident", sweep.plugin, expected_code=2
        )
        [copy] = (path for path in directory.glob("code/*/mine.py") if str(path) in error)
        resumed = run_main("sweep", "--out", directory, "--family", "trident", copy)
        assert resumed["searches"] == sweep.result["searches"]
    finally:
        sibling.write_text("")
