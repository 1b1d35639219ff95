"""Helpers that read a sweep back from MLflow."""

from mlflow import MlflowClient

from trident.records import read_runs, read_sweep

STATUSES = {"COMPLETE": "FINISHED", "PRUNED": "KILLED", "FAIL": "FAILED"}


def create_client(directory, uri=None):
    return MlflowClient(uri or f"sqlite:///{directory / 'mlflow.db'}")


def get_logged_runs(directory, uri=None, rows=False):
    """Return the parent run and its children by key: the training runs, or the table `rows`."""
    client = create_client(directory, uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    runs = client.search_runs(experiments, f"tags.sweep_id = '{read_sweep(directory).id}'")
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    children = {
        run.data.tags["run"]: run
        for run in runs
        if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    }
    assert len(children) + 1 == len(runs), "a run is duplicated or has another parent"
    return parent, {key: r for key, r in children.items() if ("table" in r.data.tags) == rows}


def assert_mirrored(directory, uri=None):
    """Assert that MLflow has one run for each record of a stopped sweep, and each epoch once."""
    client, records = create_client(directory, uri), read_runs(directory)
    parent, children = get_logged_runs(directory, uri)
    assert parent.info.status != "RUNNING"
    assert children.keys() == records.keys()
    for name, record in records.items():
        run, epochs = children[name], record.history
        assert run.info.run_name.partition(" (")[0] == name
        assert run.info.status == STATUSES.get(record.state, "KILLED"), name
        assert run.data.tags["state"] == (record.state if record.finished else "INTERRUPTED")
        for key, values in {
            "val/auc": [(epoch.epoch, epoch.val["auc"]) for epoch in epochs],
            "loss/total": [(e.epoch, e.losses["total"]) for e in epochs if "total" in e.losses],
        }.items():
            points = client.get_metric_history(run.info.run_id, key)
            assert sorted((p.step, p.value) for p in points) == values, name
