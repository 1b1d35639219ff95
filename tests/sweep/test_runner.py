"""The commands from end to end: real images, trainer, Ray and MLflow, with tiny frozen models."""

import fcntl
import json
import os
import random
import runpy
import shutil
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import torch

from tests.conftest import ISOLATION_VARIABLE
from tests.features.photos import COLOURS, PATTERNS, write_photos
from tests.sweep.processes import (
    assert_consistent,
    get_learning_curves,
    kill_driver,
    list_workers,
    start_process,
    wait_for_exit,
    wait_until,
)
from tests.tiny_models import save_tiny_siglip, save_tiny_sources
from tests.tracking.logged import assert_mirrored, get_logged_runs
from trident.cli.main import main
from trident.evaluation.analysis_file import read_analysis
from trident.families.trident.config import ABLATION_FLAGS
from trident.inference.metadata import read_metadata
from trident.records import has_sweep, read_runs, read_sweep
from trident.sweep.directory import get_default_directory

SWEEP_FLAGS = ["--trials", "3", "--epochs", "12", "--no-prune", "--confirm-top", "1"]
SWEEP_FLAGS += ["--confirm-seeds", "2", "--residual-epochs", "5", "--json"]
SWEEP_FLAGS += ["--family", "trident", "prototypes", "gaussian", "linear"]
# These have no effect in a sweep of only the Gaussian head.
INEFFECTIVE_FLAGS = (
    *("--trials 50", "--hours 1", "--no-prune", "--start-from runs/old", "--confirm-top 2"),
    *("--confirm-seeds 2", "--checkpoint-seconds 5", "--ablation-seeds 2", "--epochs 3"),
    *("--patience 1", "--lr 0.1", "--residual-epochs 3"),
)
USER_FILES = ("tables/ablation.tex", "figures/ablation.svg", "study.log.bak", "notes.txt")


@dataclass
class Launcher:
    root: Path
    flags: list[str]

    @property
    def environment(self):
        return os.environ | {"TRIDENT_HOME": str(self.root / "home"), "OMP_NUM_THREADS": "1"}

    def start_command(self, *arguments, wrapper=()):
        command = [*wrapper, sys.executable, "-m", "trident", *arguments]
        return start_process(command, env=self.environment)

    def start_sweep(self, directory, *extra_flags, wrapper=()):
        return self.start_command(
            "sweep", *self.flags, *SWEEP_FLAGS, "--out", directory, *extra_flags, wrapper=wrapper
        )


def wait_for_summary(process):
    completed = wait_for_exit(process)
    assert completed.returncode == 0 and "Traceback" not in completed.stderr, completed.stderr
    return json.loads(completed.stdout)


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    root = tmp_path_factory.mktemp("commands")
    models = save_tiny_sources(root)
    flags = ["--dataset", str(write_photos(root / "[red]photos", per_pair=8))]
    flags += ["--backbone", models["backbone"], str(save_tiny_siglip(root / "tiny-siglip"))]
    return Launcher(root, [*flags, "--word-model", models["word_model"]])


@pytest.fixture(scope="module")
def reference(launcher):
    """An uninterrupted sweep with an empty cache, in a namespace that has only loopback."""
    directory, network_path = launcher.root / "reference", launcher.root / "network.json"
    for name in USER_FILES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("mine")
    if ISOLATION_VARIABLE not in os.environ:
        return directory, wait_for_summary(launcher.start_sweep(directory)), None
    monitor = [
        "unshare",
        "--map-root-user",
        "--net",
        sys.executable,
        "-m",
        "tests.sweep.network_monitor",
    ]
    summary = wait_for_summary(launcher.start_sweep(directory, wrapper=[*monitor, network_path]))
    return directory, summary, json.loads(network_path.read_text())


@pytest.mark.isolated
def test_sweep_uses_only_loopback(reference):
    network = reference[2]
    assert network["control"] > 0  # the counter does see a connection that has no route
    assert network["unroutable"] == network["unanswered_datagrams"] == 0
    assert len(network["listening"]) > 2
    assert {address for address, _ in network["listening"]} <= {
        "127.0.0.1",
        "::1",
        "::ffff:127.0.0.1",
    }


def test_sweep_tests_and_exports_winner(reference):
    directory, summary, _ = reference
    runs, sweep = assert_consistent(directory), read_sweep(directory)
    assert_mirrored(directory)
    assert [(t["number"], t["state"], t["epochs"]) for t in summary["trials"]] == [
        (number, "COMPLETE", 12) for number in range(3)
    ]
    groups = {*sweep.families.values(), "paper", sweep.searches["trident"].default_group}
    tested = {name for group in groups for name in sweep.confirmation[group]}
    assert {run.name for run in runs.values() if run.test} == tested
    seeds = [runs[name] for name in sweep.confirmation[sweep.winner]]
    assert summary["winner"]["test"]["auc"] == pytest.approx(fmean(r.test["auc"] for r in seeds))
    assert summary["winner"]["params"] == seeds[0].params
    assert list(Path(summary["winner"]["model"]).glob("*.safetensors"))
    assert get_logged_runs(directory)[0].info.run_name == "sweep reference"
    assert summary["baseline"].keys() == {"val", "test"}
    assert (directory / "report.html").is_file()
    assert len(list(directory.glob("checkpoints/*"))) == sum(r.keeps_model for r in runs.values())
    assert {(directory / name).read_text() for name in USER_FILES} == {"mine"}


def test_search_uses_backbone_of_best_baseline(reference):
    directory, summary, _ = reference
    runs, sweep = read_runs(directory), read_sweep(directory)
    baseline_runs = [run for run in runs.values() if run.stage == "screen"]
    assert {run.name for run in baseline_runs} == {
        *(
            f"{name}-tiny-{model}"
            for name in ("gaussian", "linear")
            for model in ("dinov2", "siglip")
        ),
        *("prototypes-tiny-siglip", "zero-shot-tiny-siglip"),
    }
    best = max(run.value for run in baseline_runs)
    [search_backbone] = {run.backbone for run in runs.values() if run.family == "trident"}
    assert search_backbone in {run.backbone for run in baseline_runs if run.value == best}
    assert {run.device for run in runs.values() if run.history} == {"CPU"}

    families = summary["families"]
    assert families.keys() - {"blend"} == {
        "trident",
        "prototypes",
        "gaussian",
        "linear",
        "zero-shot",
    }
    assert all(
        scores["backbone"] and scores["val"] and scores["test"] for scores in families.values()
    )
    assert families["linear"]["test"] == summary["baseline"]["test"]
    assert summary["winner"]["test"] == families[summary["winner"]["family"]]["test"]
    single_model_scores = (
        scores["val"]["auc"] for name, scores in families.items() if name != "blend"
    )
    assert sweep.winner == "blend" or summary["winner"]["val"]["auc"] == max(single_model_scores)
    assert sweep.verdicts and all(v["caveat"] != "seeds only" for v in sweep.verdicts.values())


def test_tested_models_are_scored_in_both_worlds(reference):
    directory, summary, _ = reference
    tested = [run for run in read_runs(directory).values() if run.test]
    assert summary["worlds"].keys() == {
        g for g, row in summary["confirmation"].items() if row["test"]
    }
    for run in tested:
        assert run.worlds["closed"]["1"] == pytest.approx(run.test)
        assert run.worlds["open"]["1"]["exact_auc"] <= run.test["exact_auc"]
        assert run.feasibility["pair_count"] <= run.feasibility["open_pair_count"]
    assert read_analysis(directory).precision_curves["object"]["coverages"][-1] == 1
    assert "with feasibility" in (directory / "tables/worlds.md").read_text()


@pytest.mark.slow
def test_sensitivity_and_further_k_extend_a_finished_sweep(launcher, reference, tmp_path):
    directory, vectors = shutil.copytree(reference[0], tmp_path / "sweep"), tmp_path / "glove.txt"
    words = sorted({"dark", "blue", *COLOURS, *PATTERNS})
    vectors.write_text(
        "\n".join(f"{word} {index} {index % 3} 1" for index, word in enumerate(words))
    )
    flags = ["--report-top-k", "2", "--feasibility-vectors", vectors, "--json"]
    summary = wait_for_summary(launcher.start_command("sweep", "--out", directory, *flags))
    assert summary["worlds"][summary["winner"]["name"]]["calibrated"].keys() == {"1", "2"}
    assert "glove.txt" in (directory / "tables/worlds.md").read_text()

    flags = ["--setting", "smoothing=0.5", "weight_pri=0", "--seeds", "2", "--json"]
    summary = wait_for_summary(launcher.start_command("sensitivity", directory, *flags))
    assert (summary["winner"]["test"], summary["phase"]) == (reference[1]["winner"]["test"], "done")
    verdicts = [verdict for verdict in summary["verdicts"] if verdict["table"] == "sensitivity"]
    assert len(verdicts) == 4 and all(v["caveat"] != "seeds only" for v in verdicts)
    assert (directory / "tables/sensitivity.csv").read_text().startswith("setting,value,")
    assert len(list(directory.glob("checkpoints/*"))) == len(
        list(reference[0].glob("checkpoints/*"))
    )
    assert_mirrored(directory)
    runs = read_runs(directory)
    assert wait_for_summary(launcher.start_command("sensitivity", directory, *flags)) == summary
    assert read_runs(directory) == runs


def test_status_repeats_summary_without_heavy_imports(reference):
    directory, summary, _ = reference
    completed = wait_for_exit(
        start_process(
            [sys.executable, "-X", "importtime", "-m", "trident", "status", directory, "--json"]
        )
    )
    assert json.loads(completed.stdout) == summary
    imported = {line.rpartition("|")[2].strip() for line in completed.stderr.splitlines()}
    assert imported.isdisjoint({"torch", "ray", "optuna", "mlflow"})
    assert "[red]photos: finished" in completed.stderr and "Linear probe" in completed.stderr


def test_train_reproduces_exported_run(launcher, reference, tmp_path):
    directory = reference[0]
    trained = wait_for_summary(
        launcher.start_command(
            "train", "--config", directory / "winner.yaml", "--out", tmp_path / "run", "--json"
        )
    )
    sweep, runs = read_sweep(directory), read_runs(directory)
    run = max((runs[name] for name in sweep.confirmation[sweep.winner]), key=lambda run: run.value)
    assert trained["val"] == pytest.approx(run.val)
    assert trained["test"] == pytest.approx(run.test)


@pytest.mark.slow
def test_provisional_model_predicts_until_winner_replaces_it(
    launcher, reference, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("TRIDENT_HOME", launcher.environment["TRIDENT_HOME"])
    driver = launcher.start_sweep(directory := tmp_path / "sweep", "--epochs", "1000")
    wait_until(lambda: has_sweep(directory) and read_sweep(directory).provisional, driver)
    kill_driver(driver)
    runs = read_runs(directory)
    best = max(run.value for run in runs.values() if run.stage == "screen")
    assert runs[read_sweep(directory).provisional].value == best
    assert not any(run.test for run in runs.values())
    assert main(["status", str(directory)]) == 0
    assert "A provisional model is ready" in capsys.readouterr().out
    image = next(Path(launcher.flags[1]).glob("images/**/*.*"))
    assert main(["predict", str(directory), str(image), "--json"]) == 0
    assert "probability" in capsys.readouterr().out
    assert reference[1]["provisional"] is None and "provisional" not in reference[1]["notes"]


@pytest.fixture
def flock_unsupported(tmp_path, monkeypatch):
    """Make flock raise ENOSYS under tmp_path/sweep, in this process and in those that it starts."""
    source = f"""
import errno, fcntl, os

def flock(file, operation, real_flock=fcntl.flock):
    descriptor = file if isinstance(file, int) else file.fileno()
    if os.readlink(f"/proc/self/fd/{{descriptor}}").startswith({str(tmp_path / "sweep")!r}):
        raise OSError(errno.ENOSYS, "Function not implemented")
    return real_flock(file, operation)

fcntl.flock = flock
"""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setattr(fcntl, "flock", fcntl.flock)  # so that it is restored
    runpy.run_path(tmp_path / "site/sitecustomize.py")


@pytest.mark.usefixtures("flock_unsupported")  # test_executor.py kills a driver that has flock
@pytest.mark.slow
def test_killed_sweep_resumes_to_same_scores_without_flock(launcher, reference, tmp_path, capsys):
    directory = tmp_path / "sweep"
    driver = launcher.start_sweep(directory, "--checkpoint-seconds", "0")
    wait_until(lambda: list(directory.glob("checkpoints/trial-000*.pt")), driver)
    assert (directory / "driver.lock").read_text().split()[0] == str(driver.pid)  # a soft lock
    for worker in list_workers(driver):
        worker.kill()
    assert main(["sweep", *launcher.flags, *SWEEP_FLAGS, "--out", str(directory)]) == 2
    assert f"Another driver (process {driver.pid} " in capsys.readouterr().err
    assert main(["status", str(directory)]) == 0
    assert " running" in capsys.readouterr().out

    wait_until(lambda: list(directory.glob("checkpoints/trial-002*.pt")), driver)
    kill_driver(driver)
    assert main(["status", str(directory), "--json"]) == 0
    output = capsys.readouterr()
    assert "stopped in the" in output.err and "left" in output.err and "RUNNING" not in output.out
    assert main(["ablate", str(directory)]) == 2
    assert "no winner yet" in capsys.readouterr().err

    summary = wait_for_summary(launcher.start_sweep(directory))
    assert get_learning_curves(assert_consistent(directory)) == get_learning_curves(
        read_runs(reference[0])
    )
    assert summary["winner"]["test"] == reference[1]["winner"]["test"]
    assert_mirrored(directory)


@pytest.mark.slow
def test_extension_succeeds_with_unreachable_mlflow_server(launcher, reference, tmp_path):
    directory = shutil.copytree(reference[0], tmp_path / "sweep")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        uri = f"http://user:secret@127.0.0.1:{closed_port.getsockname()[1]}"
        extra_flags = ["--trials", "4", "--splits", "1", "--tracking-uri", uri, "--json"]
        completed = wait_for_exit(launcher.start_command("sweep", "--out", directory, *extra_flags))
    assert completed.returncode == 0 and "MLflow is behind" in completed.stderr
    assert json.loads(completed.stdout)["winner"] and "scored before" in " ".join(
        completed.stderr.split()
    )
    sweep = read_sweep(directory)
    assert sweep.splits.keys() >= {*sweep.families.values(), "paper"}
    runs, before = assert_consistent(directory), read_runs(reference[0])
    assert runs["trial-003"].state == "COMPLETE"
    assert all(runs[name].split == 1 and runs[name].test for [name] in sweep.splits.values())
    assert all(runs[name].history == run.history for name, run in before.items())
    assert read_sweep(directory).earlier_winners == [reference[1]["winner"]["name"]]
    assert not [path for path in directory.glob("*.json") if "secret" in path.read_text()]


def test_different_dataset_is_rejected(launcher, reference, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TRIDENT_HOME", launcher.environment["TRIDENT_HOME"])
    other, before = write_photos(tmp_path / "other"), read_runs(reference[0])
    flags = [*launcher.flags, *SWEEP_FLAGS, "--dataset", str(other), "--out", str(reference[0])]
    assert main(["sweep", *flags]) == 2
    assert f"now {other} (fingerprint" in capsys.readouterr().err
    assert read_runs(reference[0]) == before


def test_missing_or_corrupt_files_are_rebuilt(launcher, reference, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TRIDENT_HOME", launcher.environment["TRIDENT_HOME"])
    directory, before = shutil.copytree(reference[0], tmp_path / "sweep"), read_runs(reference[0])
    metadata = read_metadata(directory / "model")
    shutil.rmtree(directory / "model")
    (directory / "runs/._trial-001.json").write_bytes(b"\0\5\26\7")
    for words in (launcher.root / "home/words").glob("*.npy"):
        os.truncate(words, 200)
    assert main(["sweep", "--out", str(directory)]) == 0
    rebuilt = read_metadata(directory / "model")
    assert (rebuilt.val, rebuilt.closed_world, rebuilt.members[0].settings) == (
        metadata.val,
        metadata.closed_world,
        metadata.members[0].settings,
    )
    assert read_runs(directory) == before and not read_sweep(directory).earlier_winners
    os.truncate(directory / "analysis.json", 99)
    assert main(["sweep", "--out", str(directory)]) == 0
    assert read_analysis(directory) == read_analysis(reference[0])

    (directory / "runs/paper-seed-1.json").unlink()
    assert main(["status", str(directory)]) == 0
    os.truncate(directory / "runs/trial-001.json", 99)
    capsys.readouterr()
    assert main(["status", str(directory)]) == 2
    assert "trial-001.json" in (stderr := capsys.readouterr().err) and "Delete it" in stderr


def write_table(photos, path, reverse=False):
    rows = torch.load(photos / "metadata_compositional-split-natural.t7")
    lines = [f"{photos}/images/{r['image']},{r['attr']},{r['obj']},{r['set']}" for r in rows]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["image,attribute,object,set", *(lines[::-1] if reverse else lines)]))
    return path


@pytest.mark.slow
def test_tables_are_identified_by_content_not_name_or_row_order(
    launcher, reference, tmp_path, monkeypatch, capsys
):
    """The first table has no auxiliary attributes, so its sweep disables smoothing."""
    monkeypatch.setenv("TRIDENT_HOME", launcher.environment["TRIDENT_HOME"])
    monkeypatch.chdir(tmp_path)
    first = write_table(Path(launcher.flags[1]), tmp_path / "shoes/labels.csv")
    second = write_table(write_photos(tmp_path / "other"), tmp_path / "hats/labels.csv")
    flags = [
        *launcher.flags,
        "--family",
        "trident",
        "--backbone",
        launcher.flags[3],
        "--epochs",
        "1",
    ]
    flags += ["--trials", "1", "--confirm-seeds", "1", "--storage", str(tmp_path / "shared")]
    summary = wait_for_summary(
        launcher.start_command(
            "sweep", *flags, "--dataset", first, "--out", tmp_path / "runs/labels", "--json"
        )
    )
    sweep, before = read_sweep(Path("runs/labels")), read_runs(Path("runs/labels"))
    assert (summary["winner"]["family"], sweep.dataset_name) == ("trident", "shoes/labels")
    assert before["trial-000"].settings["no_smoothing"] and "no LLM" in sweep.notes["smoothing"]
    assert get_default_directory(str(second), None) == Path("runs/hats-labels")

    stored = {
        path: path.read_bytes() for path in Path("shared/sweeps").rglob("*") if path.is_file()
    }
    assert main(["sweep", *flags, "--dataset", str(second), "--out", "another-user/labels"]) == 2
    assert "differs from this one" in capsys.readouterr().err
    assert not Path("another-user").exists()
    assert stored == {p: p.read_bytes() for p in Path("shared/sweeps").rglob("*") if p.is_file()}

    write_table(Path(launcher.flags[1]), first, reverse=True)
    assert main(["sweep", *flags, "--dataset", str(first)]) == 0
    assert read_runs(Path("runs/labels")) == before


@pytest.mark.slow
def test_ablate_trains_every_variant_and_static_vectors(launcher, tmp_path):
    directory, vectors = tmp_path / "ablation", tmp_path / "vectors.txt"
    words = {"dark", "blue", "vivid", "noisy", *COLOURS, *PATTERNS, *(f"{p}like" for p in PATTERNS)}
    rng = random.Random(0)
    lines = [" ".join([word, *(f"{rng.gauss():.3f}" for _ in range(8))]) for word in sorted(words)]
    vectors.write_text("\n".join(lines))
    flags = ["--epochs", "2", "--ablation-seeds", "1", "--word-vectors", vectors, "--json"]
    summary = wait_for_summary(
        launcher.start_command("ablate", *launcher.flags, *flags, "--out", directory)
    )
    assert (summary["trials"], summary["winner"]) == ([], None)
    assert len(summary["ablation"]) == len(ABLATION_FLAGS) + 2
    assert all(row["val"] and row["test"] for row in summary["ablation"].values())
    runs = assert_consistent(directory)
    ablated = [run for run in runs.values() if run.stage == "ablation"]
    assert len({run.history[0].losses["total"] for run in ablated}) == len(ablated)
    assert_mirrored(directory)
    assert "word-vectors" in (directory / "tables" / "ablation.md").read_text()


@pytest.mark.slow
def test_ablate_uses_best_config_of_sweep(launcher, reference, tmp_path):
    directory = shutil.copytree(reference[0], tmp_path / "sweep")
    for outcomes_path in (directory / "flips").iterdir():
        os.truncate(outcomes_path, 99)
    summary = wait_for_summary(
        launcher.start_command("ablate", directory, "--ablation-seeds", "1", "--json")
    )
    assert read_sweep(directory).verdicts.items() >= read_sweep(reference[0]).verdicts.items()
    assert summary["winner"]["test"] == reference[1]["winner"]["test"]
    sweep, runs = read_sweep(directory), read_runs(directory)
    search = sweep.searches["trident"]
    full, best = (
        runs[search.ablation["full"][0]],
        runs[sweep.confirmation[search.ablated_group][-1]],
    )
    assert full.family == "trident" and full.settings.items() >= best.params.items()
    assert wait_for_summary(launcher.start_sweep(directory))["ablation"] == summary["ablation"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "--dataset", "dmeo"], "Did you mean 'demo'"),
        (["sweep", "--dataset", "demo", "--trials", "0"], "trials must be from 1"),
        (["sweep", "--dataset", "demo", "--ablation-vectors", "f"], "without --ablate"),
        (["sweep", "--dataset", "demo", "--family", "svm"], "family must be trident, "),
        (["sweep", "--dataset", "demo", "--family", "linear", "--ablate"], "nothing to ablate"),
        (["sweep", "--dataset", "demo", "--tracking-uri", "me:a b@host"], "--tracking-uri"),
        *(
            (
                ["sweep", "--dataset", "demo", "--family", "gaussian", flag, *values],
                flag.replace("--no-", "--"),
            )
            for flag, *values in map(str.split, INEFFECTIVE_FLAGS)
        ),
        (["ablate"], "Pass a sweep's directory, or --dataset"),
        (["ablate", "nowhere"], "not a sweep directory"),
        (["ablate", "nowhere", "--epochs", "2"], "Remove --epochs"),
        (["sensitivity", "nowhere"], "not a sweep directory"),
        (["sensitivity", "nowhere", "--seeds", "0"], "seeds must be from 1"),
        (["sweep", "--dataset", "demo", "--report-top-k", "0"], "report_top_k must be from 1"),
        (["status", "nowhere"], "not a sweep directory"),
    ],
)
def test_invalid_input_is_named_and_creates_no_files(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_sweep_is_consistent_after_twenty_random_kills(launcher, reference, tmp_path):
    """A sweep that finishes is extended, so that kills occur in every stage."""
    directory, rng = tmp_path / "sweep", random.Random(0)
    trials, kills, finished, driver = 10, 0, {}, None

    def start_driver():
        return launcher.start_sweep(
            directory, "--trials", trials, "--prune", "--checkpoint-seconds", "0.3"
        )

    def count_epochs():
        return sum(len(run.history) for run in read_runs(directory).values())

    def make_progress_check(epoch_count):
        return lambda: driver.poll() is not None or count_epochs() > epoch_count

    while kills < 20:
        driver = driver or start_driver()
        kill_mode = rng.choice(["worker", "worker", "worker", "driver", "driver", "group", "early"])
        if kill_mode != "early":
            wait_until(make_progress_check(count_epochs()))
        time.sleep(rng.uniform(0, 8 if kill_mode == "early" else 3))
        if driver.poll() is not None:
            wait_for_summary(driver)
            driver, trials = None, trials + 5
            continue
        if kill_mode != "worker":
            kill_driver(driver, whole_group=kill_mode == "group")
            driver, kills = None, kills + 1
        elif training := list_workers(driver):
            with suppress(psutil.NoSuchProcess):
                rng.choice(training).kill()
                kills += 1
        finished = {n: run for n, run in read_runs(directory).items() if run.finished} | finished
        print(kills, kill_mode, len(finished), "runs finished")

    assert wait_for_summary(driver or start_driver())["winner"]
    runs = assert_consistent(directory)
    assert_mirrored(directory)
    assert "FAIL" not in {run.state for run in runs.values()}
    assert finished and all(runs[name].history == run.history for name, run in finished.items())
    assert (
        get_learning_curves(runs)["trial-000"]
        == get_learning_curves(read_runs(reference[0]))["trial-000"]
    )
