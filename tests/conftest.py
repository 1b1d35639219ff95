import os

import pytest
import torch

ISOLATION_VARIABLE = "TRIDENT_TESTS_ISOLATED"  # set by isolated.sh

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TRIDENT_PRETEND_GPUS"] = "1"  # the GPUs that tests declare to Ray are not there
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (at 15, workers starve on a busy machine)
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test may read the user's cache or use their API key."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIDENT_HOME", str(tmp_path_factory.mktemp("trident-home")))
        for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
            patch.delenv(name, raising=False)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("isolated") and ISOLATION_VARIABLE not in os.environ:
        pytest.skip("needs a network namespace: run it through tests/isolated.sh")
