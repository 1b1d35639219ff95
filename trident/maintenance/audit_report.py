"""Writing an audit as a CSV file and a page of thumbnails."""

import csv
import io
from pathlib import Path

from trident.data.readers.table_formats import escape_cell
from trident.data.splits.storage import get_image_names
from trident.errors import InputError
from trident.inference.analysis import encode_thumbnail
from trident.inference.metadata import check_writable
from trident.maintenance.audit import Audit
from trident.records import has_sweep
from trident.reporting.report import (
    REPORT_FILE,
    load_template,
    read_manifest,
    write_generated_files,
)

TABLE_FILE = "tables/audit.csv"
_CSV_HEADER = (
    *("rank", "image", "attribute", "object"),
    *("suggested_attribute", "suggested_object", "error_probability", "suspect"),
)


def check_output_directory(directory: Path) -> None:
    """Reject a directory whose own report the audit would replace."""
    check_writable(directory)
    if has_sweep(directory) or read_manifest(directory).keys() - {REPORT_FILE, TABLE_FILE}:
        raise InputError(f"{directory} contains a sweep or its report. Pass another --out.")


def write_audit(directory: Path, audit: Audit, source: Path, thumbnail_count: int) -> None:
    """Write REPORT_FILE and TABLE_FILE. Images are named as from the dataset `source`."""
    names = get_image_names((label.image for label in audit.labels), source)
    contents = {
        TABLE_FILE: _format_table(audit, names),
        REPORT_FILE: _render_page(audit, names, thumbnail_count),
    }
    if skipped := write_generated_files(directory, contents):
        raise InputError(
            f"Not overwritten in {directory}, because you added or edited it: "
            f"{' and '.join(skipped)}. Move it, or pass another --out."
        )


def _format_table(audit: Audit, names: list[str]) -> str:
    csv.writer(text := io.StringIO()).writerow(_CSV_HEADER)
    # Quoted, so that a spreadsheet that also splits at ";" finds no formula in a cell.
    writer = csv.writer(text, quoting=csv.QUOTE_STRINGS)
    for rank, (label, name) in enumerate(zip(audit.labels, names, strict=True), 1):
        cells = map(escape_cell, (name, *label.label, *label.suggestion))
        writer.writerow([rank, *cells, round(label.error_probability, 4), label.is_suspect])
    return text.getvalue()


def _render_page(audit: Audit, names: list[str], thumbnail_count: int) -> str:
    disputed = [
        (rank, name, label)
        for rank, (name, label) in enumerate(zip(names, audit.labels, strict=True), 1)
        if label.suggestion != label.label
    ]
    return load_template("audit.jinja").render(
        audit=audit,
        rows=disputed[:thumbnail_count],
        table_file=TABLE_FILE,
        encode_thumbnail=encode_thumbnail,
    )
