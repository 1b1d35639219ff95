import pytest

from tests.sweep.fake_sweep import (
    BACKBONE,
    OUT_OF_MEMORY,
    FakeTrainer,
    make_fake_data,
    save_fake_model,
)
from trident.cluster.cache import share_value
from trident.cluster.storage import DirectoryStorage
from trident.families.trident.config import TridentConfig
from trident.sweep import worker
from trident.sweep.jobs import DataKey, Job, WorkerSetup


@pytest.fixture
def create_attempt(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_REPORT_SECONDS", 3600)  # one report, however busy the machine is
    data_key, files = DataKey(BACKBONE), DirectoryStorage(str(tmp_path))
    datasets = {data_key: share_value(make_fake_data(tmp_path), None)}

    def create_attempt(gpu_fraction=0.0, **settings):
        settings = vars(TridentConfig(epochs=3, **settings))
        job = Job("trial", "trident", settings, data_key, (), "checkpoints/trial.pt", None)
        setup = WorkerSetup(
            FakeTrainer, save_fake_model, datasets, files, gpu_fraction=gpu_fraction
        )
        return worker.JobAttempt(job, setup)

    return create_attempt


def test_unreported_complete_run_is_not_retrained(create_attempt, tmp_path):
    unreported = create_attempt()
    assert unreported.train_until_report().is_complete
    unreported.save_checkpoint()  # as a worker does when it is stopped
    report = create_attempt().train_until_report()
    assert report.is_complete and [result.epoch for result in report.epochs] == [1, 2, 3]
    assert len((tmp_path / "epochs.log").read_text().splitlines()) == 3


def test_truncated_checkpoint_restarts_run(create_attempt, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/trial.pt").write_text('[{"epoch": 1, "los')
    report = create_attempt().train_until_report()
    assert report.is_complete and [result.epoch for result in report.epochs] == [1, 2, 3]


@pytest.mark.parametrize(("free_bytes", "category"), [(2e9, "device"), (70e9, "run")])
def test_out_of_memory_is_device_failure_only_if_gpu_is_occupied(
    free_bytes, category, create_attempt, monkeypatch
):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (free_bytes, 80e9))
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda: 1e9)
    assert (
        create_attempt(gpu_fraction=1, local_features=OUT_OF_MEMORY)
        .train_until_report()
        .failure.category
        == category
    )


def test_unusable_gpu_raises_instead_of_training_on_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("trident.device.check_gpus", lambda: ["The driver is too old."])
    with pytest.raises(worker.DeviceError, match="too old"):
        worker.create_trainer(None, None)
