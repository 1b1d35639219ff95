import pytest

from tests import factories
from trident.reporting.report import write_report


@pytest.fixture(scope="session")
def plugin_label():
    """A label that is markup in HTML, rich, Markdown, LaTeX and spreadsheets."""
    return "=<b>[/i]My_$Net$"


@pytest.fixture(scope="session")
def compared_sweep(tmp_path_factory, plugin_label):
    """A sweep of two searched families and every baseline, with its report. Read-only."""
    directory = tmp_path_factory.mktemp("sweep")
    factories.write_compared_sweep(
        directory, plugin_label=plugin_label, has_sensitivity=True, dataset_name="<b>shoes"
    )
    write_report(directory)
    return directory
