"""`run_sweep` inside a caller's process: its own Ray, a thread, and a Jupyter kernel."""

import json
import subprocess
import sys

import nbclient
import nbformat
import pytest

import trident
from tests.plugins.sources import PLUGIN, write_sweep_inputs
from trident.cli.main import main

SNAPSHOT = """
import logging, os, signal, sys
import optuna, pandas, ray, ray.tune, torch, transformers, trident

def get_process_state():
    names = ("", "ray", "ray.tune", "optuna", "transformers", "trident", "trident.sweep")
    loggers = [logging.getLogger(name) for name in names]
    return {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        "hooks": (sys.excepthook, sys.unraisablehook),
        "threads": torch.get_num_threads(),
    }

def assert_unchanged(before):
    after = get_process_state()
    difference = before["environment"].items() ^ after["environment"].items()
    assert not difference, difference
    for key in before:
        assert before[key] == after[key], (key, before[key], after[key])
"""

IN_CALLERS_RAY = """
from concurrent.futures import ThreadPoolExecutor
import json, pathlib

options = json.loads(sys.argv[1])
photos = pathlib.Path(options.pop("dataset"))
rows = torch.load(photos / "metadata_compositional-split-natural.t7")
frame = pandas.DataFrame(rows).assign(image=[photos / "images" / row["image"] for row in rows])
ray.init(num_cpus=1, include_dashboard=False)
before = get_process_state()
with ThreadPoolExecutor() as pool:
    pool.submit(trident.run_sweep, frame, "sweep", family=["gaussian", Mine], **options).result()
assert_unchanged(before)
assert ray.is_initialized() and ray.get(ray.remote(lambda: 7).remote()) == 7
"""

IN_NOTEBOOK = """
before = get_process_state()
first = trident.run_sweep(out="sweep", family=Mine, mine={"lr": 0.05}, **options)
assert len(first.trials) == 2
second = trident.run_sweep(out="sweep", trials=3)
assert_unchanged(before)
assert not ray.is_initialized()
assert list(second.trials["number"]) == [0, 1, 2]
image = next(pathlib.Path(options["dataset"], "images").iterdir())
assert len(second.winner.predict([image], top_k=2)[0]) == 2
"""


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    options = write_sweep_inputs(tmp_path_factory.mktemp("api-inputs"))
    del options["word_model"]
    return options


@pytest.mark.isolated
@pytest.mark.slow
def test_sweep_of_a_dataframe_runs_in_a_thread_inside_the_callers_ray(options, tmp_path, capsys):
    (script := tmp_path / "experiment.py").write_text(SNAPSHOT + PLUGIN + IN_CALLERS_RAY)
    command = [sys.executable, script, json.dumps(options)]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

    result = trident.load_sweep(tmp_path / "sweep")
    assert main(["status", str(tmp_path / "sweep"), "--json"]) == 0
    assert result.to_dict() == json.loads(capsys.readouterr().out)
    assert list(result.trials["family"]) == ["mine", "mine"]
    assert {"mine", "gaussian", "linear"} <= set(result.results["family"])
    assert result.results["test_auc"][0] == result.to_dict()["winner"]["test"]["auc"]


@pytest.mark.slow
def test_sweep_runs_twice_in_a_jupyter_kernel(options, tmp_path):
    cells = [SNAPSHOT, PLUGIN, f"import pathlib\noptions = {options!r}", IN_NOTEBOOK]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    nbclient.NotebookClient(notebook, timeout=900, startup_timeout=300).execute(cwd=tmp_path)
    summary = trident.load_sweep(tmp_path / "sweep").to_dict()
    assert (summary["winner"]["family"], summary["phase"]) == ("mine", "done")
    assert (tmp_path / "sweep/report.html").exists()


@pytest.mark.parametrize(
    ("invalid", "expected"),
    [
        ({"trails": 3}, "Did you mean 'trials'"),
        ({"trials": 0}, "trials must be from 1"),
        ({"family": [object]}, "Family subclass"),
        ({"set": {"mine.lr": 1}}, "Add it to --family"),
        ({"dataset": [1, 2]}, "DataFrame"),
        ({"threads": 2}, "option of `trident train`"),
    ],
)
def test_invalid_option_raises_and_writes_nothing(options, tmp_path, invalid, expected):
    with pytest.raises(trident.InputError, match=expected):
        trident.run_sweep(out=tmp_path / "sweep", **options | invalid)
    assert not list(tmp_path.iterdir())
