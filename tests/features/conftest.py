import pytest

from tests.features.photos import write_photos
from tests.tiny_models import save_tiny_llava, save_tiny_siglip, save_tiny_sources
from trident.presets.resolve import resolve_config


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIDENT_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return save_tiny_sources(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return str(save_tiny_siglip(tmp_path_factory.mktemp("siglip")))


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    return str(save_tiny_llava(tmp_path_factory.mktemp("llava")))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def photos_without_auxiliary(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos-without-auxiliary"), auxiliary=False)


@pytest.fixture
def make_request(models, photos):
    return lambda **options: resolve_config({"dataset": str(photos), **models, **options})
