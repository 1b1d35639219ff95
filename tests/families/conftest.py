import pytest

from tests.synthetic import create_training_data


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return create_training_data(tmp_path_factory.mktemp("data"))
