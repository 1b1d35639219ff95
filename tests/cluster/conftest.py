import uuid

import boto3
import pytest
from moto.server import ThreadedMotoServer

from trident.cluster import backup, lease
from trident.cluster.storage import open_storage


@pytest.fixture(scope="package")
def s3_server():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        yield boto3.client("s3")
    server.stop()


@pytest.fixture
def bucket(s3_server):
    name = uuid.uuid4().hex
    s3_server.create_bucket(Bucket=name)
    return f"s3://{name}/team"


@pytest.fixture(params=["directory", "s3"])
def storage(request):
    if request.param == "s3":
        return open_storage(request.getfixturevalue("bucket"))
    return request.getfixturevalue("directory_storage")


@pytest.fixture
def directory_storage(tmp_path):
    return open_storage(str(tmp_path / "shared"))


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(backup, "SAVE_SECONDS", 0.1)
