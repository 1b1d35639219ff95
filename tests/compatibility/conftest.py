"""Fixtures that extract the archives of generate_archive.py."""

import pytest

from tests.compatibility.releases import VERSIONS, extract_release


@pytest.fixture(scope="module", params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def release(version, tmp_path, monkeypatch):
    """A private copy of the files that `version` wrote, with its cache as TRIDENT_HOME."""
    release = extract_release(version, tmp_path)
    monkeypatch.setenv("TRIDENT_HOME", str(release.cache_directory))
    return release
